"""Times the package beside its peers."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from bench import STARTED, tables
from bench.cases import ACTIVATIONS, CASES, PRECISIONS, parse_case, random_cases
from bench.peers import COMPILED
from bench.results import OWN, Results
from bench.timing.crew import Crew
from bench.timing.runner import Outcome, Runner, failure
from bench.timing.suites import SUITES, Task
from bench.timing.workers import preload

_QUICK_CASES, _QUICK_SUITES = "decode small", ("routing", "layer")
_OPTIONAL = "sonicmoe"  # `make peers` cannot install it
_COMPILING = 0.58  # the share of the time that compiling ahead may take
_CLOSING_SECONDS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    names = dict.fromkeys(name for suite in SUITES.values() for name in suite.contenders)
    shapes = f"{', '.join(CASES)} or T,d,N,CF[,d_ff[,k]], with variants as in base-8:swiglu"
    add("--quick", action="store_true", help="routing and layer on two small cases, uncompiled")
    add("--cases", nargs="+", type=parse_case, help=shapes)
    add("--random", type=int, default=0, help="random shapes to add")
    add("--suites", nargs="+", choices=SUITES)
    add("--contenders", nargs="+", choices=names)
    add("--ours", action="store_true", help="leave out the peers")
    add("--no-compile", action="store_true", help="leave out the torch.compile contenders")
    add("--activations", nargs="+", choices=ACTIVATIONS, help="run every case with each")
    add("--precisions", nargs="+", choices=PRECISIONS, help="run every case with each")
    add("--routing", nargs="+", choices=("balanced", "skewed"), help="run every case with each")
    add("--profile", action="store_true", help="also list the time of each of our kernels")
    add("--need-peers", action="store_true", help="fail if a peer is missing, or none is timed")
    add("--seconds", type=float, default=0.05, help="of samples for each figure")
    add("--workers", type=int, help="that compile (default: the cores; without a GPU, none)")
    add("--all-configs", action="store_true", help="let Liger's autotuners try every config")
    add("--limit", type=float, default=86400, help="seconds for the run; later tasks are skipped")
    add("--contender-limit", type=float, default=60, help="seconds for a contender on a case")
    add("--out", type=Path, default=Path("results/bench.json"))


def plan(args: argparse.Namespace, on_gpu: bool) -> list[Task]:
    """Each contender on each case of each suite."""
    extra, tasks = random_cases(args.random, random.Random()), []
    variants = [words for words in (args.activations, args.precisions, args.routing) if words]
    for title in args.suites or (_QUICK_SUITES if args.quick else SUITES):
        suite = SUITES[title]
        names = [
            name
            for name in args.contenders or suite.usual
            if name in suite.contenders
            and (name in OWN or not args.ours)
            and not (name.endswith(COMPILED) and (args.quick or args.no_compile))
        ]
        usual = map(parse_case, (_QUICK_CASES if args.quick else suite.cases).split())
        shapes = [*(args.cases or usual), *extra]
        for shape, words in itertools.product(shapes, itertools.product(*variants)):
            case = shape.but(*words) if suite.has_experts else shape.but(*words, "relu")
            case = case if on_gpu else case.shrunk()
            tasks += [Task(title, case, name) for name in names if suite.serves(name, case)]
    return sorted(dict.fromkeys(tasks), key=lambda task: task.can_wait)


def _log(task: Task, outcome: Outcome) -> None:
    said = [f"{row.microseconds:.1f} µs {row.mode}" for row in outcome.rows[:2]]
    said += [f"{note.kind.upper()}: {note.reason}" for note in outcome.notes]
    phases = ", ".join(f"{name} {seconds:.1f}" for name, seconds in outcome.seconds.items())
    clock, verb = time.monotonic() - STARTED, "compiled " * bool(task.share)
    print(f"[{clock:3.0f} s] {verb}{task}", *said, f"({phases})", sep="  ", flush=True)


class _InProcess:
    """Stands in for a `Crew`."""

    def __init__(self, runner: Runner) -> None:
        self.machine, self._run = runner.machine, runner.run

    def run(self, task: Task, deadline: float) -> Outcome:
        return self._run(task)


@contextlib.contextmanager
def _runner(tasks: list[Task], args: argparse.Namespace, end: float) -> Iterator[Crew | _InProcess]:
    cores = min(32, os.cpu_count() or 1) * torch.cuda.is_available()
    count = cores if args.workers is None else args.workers
    make_runner = functools.partial(Runner, args.seconds, args.all_configs)
    if not count:
        yield _InProcess(make_runner())
        return
    preload(inductor=any(task.is_compiled for task in tasks))
    count = min(count, len({each for task in tasks for each in task.compile_tasks()}))
    with contextlib.closing(Crew(make_runner, count, args.contender_limit)) as crew:
        now = time.monotonic()
        print(f"[{now - STARTED:3.0f} s] {count} workers, started by {crew.start}", flush=True)
        for task, outcome in crew.compile(tasks, now + _COMPILING * (end - now)):
            _log(task, outcome)
        yield crew


def main(args: argparse.Namespace) -> int:
    tasks, end = plan(args, torch.cuda.is_available()), STARTED + args.limit - _CLOSING_SECONDS
    # Last, because the profiler can slow the launches that follow it.
    ours = [task for task in tasks if task.contender in OWN and task.suite != "ops"]
    profiles = [task._replace(profile=True) for task in ours if args.profile]
    with _runner(tasks, args, end) as runner:
        results, missing = Results(runner.machine()), set()
        for task in tasks + profiles:
            if time.monotonic() > end:
                late = failure(task, "the run was out of time", "skipped")
                results.notes += [] if task.profile or task.contender in missing else [late]
            elif task.contender not in missing:
                outcome = runner.run(task, end)
                missing |= {n.contender for n in outcome.notes if n.kind == "missing"} - OWN
                results.rows += outcome.rows
                results.profiles += outcome.profiles
                results.notes += outcome.notes
                results.save(args.out)
                _log(task, outcome)
        results.save(args.out)
        print(f"\n{tables.full_report(results)}\nWrote {args.out}", flush=True)
    ours_failed = any(n.contender in OWN and n.kind in ("failed", "missing") for n in results.notes)
    lacks_peers = bool(missing - {_OPTIONAL}) or all(row.contender in OWN for row in results.rows)
    return int(not results.rows or ours_failed or (args.need_peers and lacks_peers))
