"""Times the host's share of each step, on tiny CPU tensors with the launches stubbed out."""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from bench import ROOT
from bench.environment import environment
from bench.results import write_json
from bench.tables import table
from bench.timing import host_steps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--against", type=Path, help="another checkout, timed in turns with this one")
    add("--rounds", type=int, default=20, help=f"of {host_steps.CALLS} calls for each figure")
    add("--out", type=Path, default=Path("results/host.json"))


def _start(checkout: Path) -> subprocess.Popen[str]:
    program = f"import runpy; runpy.run_path({host_steps.__file__!r}, run_name='__main__')"
    env = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command, pipe = [sys.executable, "-c", program], subprocess.PIPE
    return subprocess.Popen(command, cwd=checkout, env=env, stdin=pipe, stdout=pipe, text=True)


def _ask(process: subprocess.Popen[str], step: str) -> float:
    assert process.stdin and process.stdout
    print(step, file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        raise SystemExit(f"The {step} failed.")
    return float(answer)


def _describe(checkout: Path) -> str:
    """Its commit, or else its folder's name."""
    command = ["git", "-C", str(checkout), "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or checkout.name


def main(args: argparse.Namespace) -> int:
    checkouts = {"this checkout": ROOT}
    if args.against:
        checkouts[_describe(args.against)] = args.against
    figures = []
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(_start(checkout)) for checkout in checkouts.values()]
        for step in host_steps.steps():
            rounds = [[_ask(process, step) for process in processes] for _ in range(args.rounds)]
            medians = [round(statistics.median(times), 1) for times in zip(*rounds, strict=True)]
            figures.append([step, *medians])
    header = ["CPU µs", *checkouts]
    print(table(header, figures))
    about = environment(torch.device("cpu")) | {"command": "python -m bench host"}
    write_json(args.out, {"environment": about, "columns": header, "rows": figures})
    return 0
