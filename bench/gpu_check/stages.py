"""What the check runs, in which order and for how long."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

SECONDS = "SECONDS"  # in a command, stands for the time that its stage has


class Stage(NamedTuple):
    """Commands that run side by side. If a `vital` stage fails, nothing later can work."""

    commands: list[list[str]]
    env: dict[str, str]
    vital: bool = False


class Round(NamedTuple):
    """Stages that run side by side, and the seconds that they are owed."""

    seconds: float
    stages: dict[str, Stage]


def capabilities() -> list[str]:
    """The compute capability of each GPU, such as "9.0"."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).split()
    except (OSError, subprocess.CalledProcessError):
        return []


def rounds(folder: Path, gpus: list[str], bench_options: list[str]) -> list[Round]:
    """A round that takes timings has the GPU to itself. Its JSON goes into `folder`."""

    def python(words: str, *more: str) -> list[str]:
        return [sys.executable, *words.split(), *more]

    def bench(name: str, *options: str) -> dict[str, Stage]:
        command = python(
            f"-m bench --profile --limit {SECONDS} --out", str(folder / f"{name}.json"), *options
        )
        return {name: Stage([command], {})}

    architectures = {"TORCH_CUDA_ARCH_LIST": ";".join(sorted(set(gpus)) or ["9.0"])}
    commands = [python("setup.py -q build_ext --inplace"), python("-m bench.gpu_check.imports")]
    build = Stage(commands, architectures, vital=True)
    first = (
        "--suites layer routing --cases base-8 base-8:swiglu --need-peers "
        "--contenders switch_kernels transformers-grouped"
    )
    pytest = "-m pytest --gpu -q --tb=short -rN -p bench.gpu_check.failures"
    workers = max(1, min(16, os.cpu_count() or 1) - 3)
    # The tests that take tens of GB share a group, and so run one at a time.
    tests = [python(f"{pytest} -n {workers} --dist loadgroup")]
    sanitize = ["compute-sanitizer", "--error-exitcode=1", "--tool"]
    steps = python("-m tests.support.small_steps")
    torchrun = f"-m torch.distributed.run --nproc-per-node {len(gpus) or 1} --master-addr 127.0.0.1"
    checks = {
        "self-check": Stage([python("-m switch_kernels")], {}),
        "tests": Stage(tests, {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}),
        # Without torch's allocator, each tensor is an allocation whose ends the sanitizer knows.
        "sanitizer": Stage(
            [[*sanitize, tool, *steps] for tool in ("memcheck", "racecheck", "initcheck")],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        ),
        "nccl": Stage([python(f"{torchrun} -m tests.distributed.on_gpus")], {}),
    }
    return [
        Round(20, {"build": build}),
        Round(65, bench("first", *first.split())),
        Round(110, checks),
        Round(215, bench("bench", *(bench_options or ["--need-peers"]))),
    ]
