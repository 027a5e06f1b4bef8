"""Times the package beside its reference and the installed peers."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch._functorch import config as functorch_config
from tqdm import tqdm

from bench.cases import CASES, PRECISIONS, Case, parse_case, random_cases
from bench.peers import COMPILED, CONTENDERS, OURS
from bench.results import Results, Row
from bench.timing.layers import HF_CONTENDERS, HF_PATCHED, layer_jobs
from bench.timing.timer import Timer, make_timer
from bench.timing.workloads import Job, op_jobs, routing_jobs

SUITES: dict[str, Callable[[str, Case, torch.device], Iterator[Job]]] = {
    "routing": routing_jobs,
    "ops": op_jobs,
    "layer": layer_jobs,
    "hf": layer_jobs,
}
_HF_DECODE = Case("decode-128", 32, 768, 128, None, 3072)  # the block's target starts at 64 experts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--quick", action="store_true", help="routing and layer on two small cases, uncompiled")
    add("--cases", nargs="+", type=parse_case, help=f"{', '.join(CASES)}, or T,d,N,CF[,d_ff]")
    add("--random", type=int, help="random shapes to add (default: 2, or 0 with --cases)")
    add("--suites", nargs="+", choices=SUITES)
    add("--contenders", nargs="+", choices=[*CONTENDERS, *HF_CONTENDERS])
    add("--no-compile", action="store_true", help="leave out the torch.compile contenders")
    add("--precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    add("--routing", nargs="+", choices=("balanced", "skewed"), default=["balanced"])
    add("--seconds", type=float, default=0.1, help="of samples for each figure")
    add("--out", type=Path, default=Path("results/bench.json"), help="the plot goes beside it")


def _plan(args: argparse.Namespace) -> Iterator[tuple[str, Case, str]]:
    """Each suite, case and contender to measure."""
    shapes = args.cases or ([CASES["decode"], CASES["small"]] if args.quick else [*CASES.values()])
    everything = not (args.cases or args.quick)
    shapes += random_cases(2 * everything if args.random is None else args.random)
    for suite in args.suites or (("routing", "layer") if args.quick else SUITES):
        names = [
            name
            for name in (HF_CONTENDERS if suite == "hf" else CONTENDERS)
            if name in (args.contenders or [name])
            and not (name.endswith(COMPILED) and (args.quick or args.no_compile))
        ]
        extra = [_HF_DECODE] if suite == "hf" and everything else []
        variants = itertools.product(shapes + extra, args.precisions, args.routing, names)
        for shape, precision, routing, name in variants:
            if shape.d_ff or SUITES[suite] is not layer_jobs:
                case = dataclasses.replace(shape, precision=precision, skewed=routing == "skewed")
                yield suite, case, name


def _measure(results: Results, timer: Timer, job: Job, case: Case, name: str, mode: str) -> Row:
    median, spread = timer.time(job.calls, mode)
    rate = job.bytes and job.bytes / median / 1e3
    share, peak = rate and rate / results.copy_gb_per_s, timer.peak_bytes(job.calls[0])
    return Row(case, job.work, mode, name, median, spread, rate, share, peak and peak / 1e6)


def _run(results: Results, timer: Timer, suite: str, case: Case, name: str) -> None:
    """Notes why a contender fails, so that the rest can go on."""

    def note(where: str, error: Exception) -> None:
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        results.failures.append({"contender": name, "where": where, "reason": reason})

    torch.manual_seed(0)
    if name.endswith(COMPILED):
        torch.compiler.reset()  # or the recompile limit would send later cases back to eager
    try:
        with torch.set_grad_enabled(case.training):
            for job in SUITES[suite](name, case, timer.device):
                for mode in timer.modes:
                    try:
                        results.add(_measure(results, timer, job, case, name, mode))
                    except Exception as error:
                        note(f"{case.label}, {job.work}, {mode}", error)
    except Exception as error:
        note(f"{case.label}, {suite}", error)


def main(args: argparse.Namespace) -> int:
    timer, ours = make_timer(args.seconds), (OURS, HF_PATCHED)
    # Donated buffers would forbid timing a compiled backward pass repeatedly.
    with timer.context(), functorch_config.patch(donated_buffer=False):
        results = Results(timer.device, timer.copy_bandwidth() / 1e9)
        for suite, case, name in (progress := tqdm(list(_plan(args)), unit="run")):
            progress.set_description(f"{suite}: {case.label}: {name}")
            _run(
                results, timer, suite, case if timer.device.type == "cuda" else case.shrunk(), name
            )
            results.save(args.out)
    print(results.text(ours))
    if results.rows:
        results.plot(args.out.with_suffix(".png"), ours)
        print(f"Wrote {args.out} and {args.out.with_suffix('.png')}")
    return int(
        not results.rows or any(failure["contender"] in ours for failure in results.failures)
    )
