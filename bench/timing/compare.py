"""Times the package beside its peers."""

import argparse
import contextlib
import functools
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from bench import tables
from bench.cases import ACTIVATIONS, CASES, PRECISIONS, parse_case, random_cases
from bench.peers import COMPILED
from bench.results import OWN, Results
from bench.timing.runner import Outcome, Runner, failure
from bench.timing.suites import SUITES, Task
from bench.timing.workers import Relay, Worker, WorkerLost, compile_in_parallel

_QUICK_CASES, _QUICK_SUITES = "decode small", ("routing", "layer")
_OPTIONAL = "sonicmoe"  # `make peers` cannot install it
_CONTEXT_BYTES = 1e9  # what a process takes on the GPU before it holds any tensor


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
    add("--compile-limit", type=float, default=120, help="seconds for compiling ahead")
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
    return list(dict.fromkeys(tasks))


def _compile_ahead(tasks: list[Task], args: argparse.Namespace, count: int) -> None:
    needed = list(dict.fromkeys(each for task in tasks for each in task.compile_tasks()))
    start, memory = time.monotonic(), 8e9
    workers = [Worker(functools.partial(Runner, 0)) for _ in needed[:count]]
    if torch.cuda.is_available():
        total = torch.cuda.get_device_properties().total_memory
        memory = total - _CONTEXT_BYTES * (len(workers) + 2)
    done = list(compile_in_parallel(needed, workers, memory, args.compile_limit))
    print(f"Compiled for {len(done)} of {len(needed)} tasks in {time.monotonic() - start:.0f} s")


@contextlib.contextmanager
def _runner(tasks: list[Task], args: argparse.Namespace) -> Iterator[Callable[..., Any]]:
    """Yields what calls a `Runner`'s method, here or in another process."""
    cores = (os.cpu_count() or 1) * torch.cuda.is_available()
    count = min(cores, 32) if args.workers is None else args.workers
    if not count:
        runner = Runner(args.seconds)
        yield lambda method, *arguments: getattr(runner, method)(*arguments)
        return
    make_runner = functools.partial(Runner, args.seconds)
    with contextlib.closing(Relay(make_runner, args.contender_limit)) as relay:
        _compile_ahead(tasks, args, count)
        yield relay.call


def main(args: argparse.Namespace) -> int:
    tasks = plan(args, torch.cuda.is_available())
    # Last, because the profiler can slow the launches that follow it.
    profiles = [t._replace(profile=True) for t in tasks if args.profile and t.contender in OWN]
    with _runner(tasks, args) as call:
        results, missing = Results(call("machine")), set()
        for task in tasks + [task for task in profiles if task.suite != "ops"]:
            if task.contender in missing:
                continue
            start = time.monotonic()
            try:
                outcome = call("run", task)
            except WorkerLost as error:
                outcome = Outcome(notes=[failure(task, str(error))])
            missing |= {note.contender for note in outcome.notes if note.kind == "missing"} - OWN
            results.rows += outcome.rows
            results.profiles += outcome.profiles
            results.notes += outcome.notes
            results.save(args.out)
            said = [f"{row.microseconds:.1f} µs {row.mode}" for row in outcome.rows[:2]]
            said += [f"{note.kind.upper()}: {note.reason}" for note in outcome.notes]
            print(f"[{time.monotonic() - start:4.1f} s] {task}", *said, sep="  ", flush=True)
    print(f"\n{tables.full_report(results)}\nWrote {args.out}")
    ours_failed = any(note.contender in OWN and note.kind != "too large" for note in results.notes)
    lacks_peers = bool(missing - {_OPTIONAL}) or all(row.contender in OWN for row in results.rows)
    return int(not results.rows or ours_failed or (args.need_peers and lacks_peers))
