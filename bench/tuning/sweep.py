"""Improves each rule of the launch table on this GPU, and writes the table after each."""

import argparse
import csv
import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tqdm import tqdm
from triton.errors import TritonError

from bench.timing import verify
from bench.timing.timer import Timer, make_timer
from bench.tuning.rules import typical_call
from switch_kernels.kernels import replay, tuning
from switch_kernels.kernels.tuning import Config, Rule

_RANGES = {
    "rows": (2, 256),
    "columns": (32, 256),
    "depth": (16, 256),
    "warps": (2, 8),
    "waves": (1, 32),
}
_WORTHWHILE = 0.97  # a smaller gain may be noise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kernels = list(dict.fromkeys(rule.kernel for rule in tuning.table))
    parser.add_argument("--kernels", nargs="+", choices=kernels, default=kernels)
    parser.add_argument("--split", nargs="+", type=int, choices=(0, 1), default=[0, 1])
    parser.add_argument("--max-experts", nargs="+", type=int, help="only rules with these limits")
    parser.add_argument("--out", type=Path, default=tuning.TABLE_PATH)


def neighbours(config: Config) -> Iterator[Config]:
    """The configs that differ by one step in one field that the kernel uses."""
    for name, (least, most) in _RANGES.items():
        value = getattr(config, name)
        yield from (
            config._replace(**{name: v}) for v in (value // 2, value * 2) if least <= v <= most
        )
    if config.stages > 1:
        yield from (
            config._replace(stages=s) for s in (config.stages - 1, config.stages + 1) if s > 1
        )


def climb(start: Config, cost: Callable[[Config], float]) -> Config:
    """Moves to the best neighbour for as long as that is worthwhile."""
    costs, best = {start: cost(start)}, start
    while True:
        costs |= {config: cost(config) for config in neighbours(best) if config not in costs}
        challenger = min(costs, key=costs.__getitem__)
        if costs[challenger] >= _WORTHWHILE * costs[best]:
            return best
        best = challenger


def _use(rule: Rule, config: Config) -> None:
    tuning.table[rule] = config
    tuning.config.cache_clear()
    replay.replays.clear()


def tune(rule: Rule, timer: Timer, width: int = 1024) -> None:
    """Leaves the rule at its best config. One that fails to compile or is wrong is passed over."""
    call = typical_call(rule, torch.randn, timer.device, width)
    expected = call().float()

    def cost(config: Config) -> float:
        _use(rule, config)
        try:
            verify.assert_close("the result", call(), expected)
        except (ArithmeticError, TritonError) as error:
            tqdm.write(f"{rule}, {config}: {type(error).__name__}")
            return math.inf
        return timer.time([call], timer.modes[-1]).median

    _use(rule, climb(tuning.table[rule], cost))


def write_table(path: Path) -> None:
    with path.open("w", newline="") as file:
        rows = [rule + config for rule, config in tuning.table.items()]
        csv.writer(file, lineterminator="\n").writerows([Rule._fields + Config._fields, *rows])


def main(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        raise SystemExit("The sweep needs a GPU: CPU timings say nothing about tile shapes.")
    timer = make_timer(0.03)
    rules = [
        rule
        for rule in tuning.table
        if rule.kernel in args.kernels
        and rule.split in args.split
        and rule.max_experts in (args.max_experts or [rule.max_experts])
    ]
    with timer.context():
        for rule in tqdm(rules, unit="rule"):
            tune(rule, timer)
            tqdm.write(f"{rule}: {tuning.table[rule]}")
            write_table(args.out)
    return 0
