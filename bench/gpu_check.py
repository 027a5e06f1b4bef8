"""Builds, tests, sanitizes and benchmarks on a GPU machine that has no network.

Uses the standard library alone, since it runs before the build. Each stage has a time limit, and
together they stay under eight minutes.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Stage(NamedTuple):
    """Commands that run side by side."""

    seconds: int
    commands: list[list[str]]
    env: dict[str, str]


def stages(out: Path) -> dict[str, Stage]:
    python = [sys.executable, "-m"]
    install = ["pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "-e", "."]
    workers = str(min(12, os.cpu_count() or 1))
    tests = ["pytest", "--gpu", "-q", "-n", workers, "--dist", "worksteal", "--tb=short"]
    sanitize = ["compute-sanitizer", "--error-exitcode=1", "--tool"]
    tools = ("memcheck", "racecheck", "initcheck")

    def bench(name: str, seconds: int, options: str) -> dict[str, Stage]:
        common = ["--random", "0", "--seconds", "0.05", "--out", str(out / f"{name}.json")]
        return {name: Stage(seconds, [[*python, "bench", *common, *options.split()]], {})}

    ours, compiled = "--contenders switch_kernels", "indexing-compiled megatron-compiled"
    return {
        "build": Stage(70, [[*python, *install]], {}),
        "tests": Stage(115, [[*python, *tests]], {}),
        # Without torch's allocator, each tensor is an allocation whose ends the sanitizer knows.
        "sanitizer": Stage(
            50,
            [[*sanitize, tool, *python, "tests.support.small_steps"] for tool in tools],
            {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        ),
        **bench("routing", 90, "--suites routing --no-compile"),
        **bench("ops", 25, f"--suites ops {ours} --cases base-128 wide"),
        **bench("layer", 55, f"--suites layer hf {ours} te-permutation hf-patched hf-stock"),
        **bench("compiled", 65, f"--suites routing {ours} {compiled} --cases base-8 small wide"),
    }


def run_stage(stage: Stage, log: Path, seconds: float) -> str:
    """Runs the commands with their output in `log`, and says how they ended."""
    deadline, processes = time.monotonic() + seconds, []
    with log.open("w") as file:
        try:
            for command in stage.commands:
                env = {**os.environ, **stage.env}
                processes.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
                    )
                )
            codes = [process.wait(deadline - time.monotonic()) for process in processes]
            return "failed" if any(codes) else "passed"
        except FileNotFoundError as error:
            return f"failed: found no {error.filename}"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def run_stages(chosen: dict[str, Stage], out: Path, total: float) -> bool:
    """A stage may use whatever time the later ones are not owed. Returns whether all passed."""
    out.mkdir(parents=True, exist_ok=True)
    path, deadline = out / "gpu-check.json", time.monotonic() + total
    summary = json.loads(path.read_text()) if path.exists() else {}
    owed = sum(stage.seconds for stage in chosen.values())
    for name, stage in chosen.items():
        owed, start = owed - stage.seconds, time.monotonic()
        verdict = run_stage(stage, out / f"{name}.log", deadline - start - owed)
        summary[name] = {"verdict": verdict, "seconds": round(time.monotonic() - start)}
        path.write_text(json.dumps(summary, indent=1) + "\n")
        print(f"{name}: {verdict} in {summary[name]['seconds']} s; see {name}.log", flush=True)
    return all(summary[name]["verdict"] == "passed" for name in chosen)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(stages(ROOT))} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"))
    args = parser.parse_args()
    known = stages(args.out.resolve())
    if unknown := set(args.stages) - set(known):
        parser.error(f"unknown stages: {', '.join(unknown)}")
    chosen = {name: known[name] for name in args.stages or known}
    return int(not run_stages(chosen, args.out, sum(stage.seconds for stage in known.values())))


if __name__ == "__main__":
    sys.exit(main())
