"""Reads tile shapes from `launch_table.csv`, which `python -m bench sweep` writes.

A table, because autotuning at run time stalls on new shapes and can change the order of sums.
"""

import csv
import functools
from pathlib import Path
from typing import NamedTuple

import torch

TABLE_PATH = Path(__file__).with_name("launch_table.csv")


class Config(NamedTuple):
    """A program owns `rows` x `columns` of the output and sums `depth` terms per step.

    Where a kernel can divide its work further, it aims at `waves` programs per multiprocessor.
    A zero marks a field that the kernel does not use.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    waves: int


class Rule(NamedTuple):
    """The sizes that a config serves. `split` is 1 for operands that `needs_split`."""

    kernel: str
    split: int
    max_experts: int
    max_tokens: int


with TABLE_PATH.open(newline="") as _file:
    table = {
        Rule(name, *map(int, numbers[:3])): Config(*map(int, numbers[3:]))
        for name, *numbers in list(csv.reader(_file))[1:]
    }


def needs_split(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether a product of these types takes more than one 16-bit tensor-core product."""
    return first is not second or first is torch.float32


def find_rule(kernel: str, split: bool, experts: int, tokens: int) -> Rule:
    """The table's first rule that covers these sizes."""
    return next(
        rule
        for rule in table
        if rule[:2] == (kernel, split) and experts <= rule.max_experts and tokens <= rule.max_tokens
    )


@functools.lru_cache(1024)
def config(kernel: str, split: bool, experts: int, tokens: int) -> Config:
    """The config for these sizes."""
    return table[find_rule(kernel, split, experts, tokens)]
