"""Reads each architecture's tile shapes from `tables/`, which `python -m bench sweep` writes.

Tables, because autotuning at run time stalls on new shapes and can change the order of sums.
"""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

import torch

TABLES = Path(__file__).with_name("tables")


class Config(NamedTuple):
    """A program owns `rows` x `columns` of the output and sums `depth` terms per step.

    Where a kernel can divide its work further, it aims at `programs` per multiprocessor. With
    none, an experts' matmul has a program for each tile. An epilogue takes `piece` columns at a
    time, and loads `ahead` pieces early. With `descriptors` of 1 the operands move through the
    tensor memory accelerator where their layout allows, and with 2 the results too. A zero marks
    what a kernel does not use.
    """

    rows: int = 0
    columns: int = 0
    depth: int = 0
    warps: int = 4
    stages: int = 1
    programs: int = 0
    piece: int = 0
    descriptors: int = 0
    ahead: int = 0


class Rule(NamedTuple):
    """The sizes that a config serves. `operands` is what the function of that name says.

    `max_size` bounds the experts for the router's kernels, and for the experts' kernels the
    length of their sums. For those, `max_tokens` counts the rows of one expert.
    """

    kernel: str
    operands: str
    max_size: int
    max_tokens: int


class Table:
    """One architecture's rules. The first that covers a call's sizes serves it."""

    def __init__(self, path: Path) -> None:
        self.configs: dict[Rule, Config] = {}
        self._rules: dict[tuple[str, str], list[Rule]] = {}
        for name, kind, *fields in list(csv.reader(path.read_text().splitlines()))[1:]:
            max_size, max_tokens, *config = map(int, fields)
            rule = Rule(name, kind, max_size, max_tokens)
            self.configs[rule] = Config(*config)
            self._rules.setdefault((name, kind), []).append(rule)

    def rule(self, kernel: str, kind: str, size: int, tokens: int) -> Rule:
        """The rule that serves these sizes."""
        rules = self._rules[kernel, kind]
        return next(rule for rule in rules if size <= rule.max_size and tokens <= rule.max_tokens)

    def config(self, kernel: str, kind: str, size: int, tokens: int) -> Config:
        """The config that serves these sizes."""
        return self.configs[self.rule(kernel, kind, size, tokens)]


def table_path(capability: tuple[int, int]) -> Path:
    """Where this architecture's own table is, if it has one."""
    return TABLES / "sm{}{}.csv".format(*capability)


@functools.cache
def table(capability: tuple[int, int]) -> Table:
    """The architecture's own table, or else the one that fits every supported GPU."""
    path = table_path(capability)
    return Table(path if path.exists() else TABLES / "default.csv")


def operands(first: torch.dtype, second: torch.dtype, narrowed: bool = False) -> str:
    """How a product of these types runs: as it is, `split` into several, or after a `cast`.

    A second operand that may be `narrowed` is cast to a 16-bit first one's type.
    """
    if first is not torch.float32 and (first is second or narrowed):
        return "16-bit" if first is second else "cast"
    return "split"
