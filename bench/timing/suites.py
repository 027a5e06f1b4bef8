"""What each suite runs, on which cases and with which contenders."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from bench.cases import PRECISIONS, Case
from bench.peers import BLOCKS, COMPILED, LAYERS, ROUTERS
from bench.results import OURS
from bench.timing.layers import block_jobs, layer_jobs
from bench.timing.workloads import Job, op_jobs, routing_jobs

FIRST_CONFIG = (0, sys.maxsize)  # as a task's share
_HEADLINE = "base-8 base-8:swiglu olmoe mid-64 decode qwen3-decode mixtral"


class Suite(NamedTuple):
    """`cases` and `usual` are what runs unless the command names others."""

    jobs: Callable[[str, Any], Iterator[Job]]
    contenders: Mapping[str, Any]
    usual: list[str]
    cases: str
    has_experts: bool

    def serves(self, name: str, case: Case) -> bool:
        if self.has_experts:
            return case.d_ff is not None and self.contenders[name].serves(case)
        return case.top_k == 1 and (case.capacity_factor is not None or not case.training)


SUITES = {
    "layer": Suite(
        layer_jobs,
        LAYERS,
        [*LAYERS],
        f"{_HEADLINE} base-8:autocast mid-64:swiglu base-8:gelu base-128 small ragged "
        "base-8:swiglu:autocast mid-64:autocast base-128:swiglu wide",
        has_experts=True,
    ),
    "routing": Suite(
        routing_jobs,
        ROUTERS,
        [name for name in ROUTERS if not name.startswith("reference")],
        "base-8 decode small mid-64 base-128 wide ragged many-experts",
        has_experts=False,
    ),
    "hf": Suite(
        block_jobs,
        BLOCKS,
        [*BLOCKS],
        "mid-64 base-128 decode-128 qwen3 qwen3-decode",
        has_experts=True,
    ),
    "ops": Suite(op_jobs, ROUTERS, [OURS], "base-128 wide", has_experts=False),
}


class Task(NamedTuple):
    """One contender on one case. With a `share` of its autotuners' configs it only compiles."""

    suite: str
    case: Case
    contender: str
    share: tuple[int, int] | None = None
    profile: bool = False

    def __str__(self) -> str:
        return f"{self.suite}: {self.case.label}: {self.contender}"

    @property
    def is_compiled(self) -> bool:
        return self.contender.endswith(COMPILED)

    @property
    def can_wait(self) -> bool:
        """Whether it should be among the first to go when time is short."""
        if self.suite == "layer":
            return self.case.label not in _HEADLINE.split()
        return self.contender == f"megatron{COMPILED}" and self.case.label != "base-8"

    @property
    def memory(self) -> int:
        """Roughly the most bytes that it holds at once."""
        case, size = self.case, PRECISIONS[self.case.precision][0].itemsize
        if not SUITES[self.suite].has_experts:
            return max(2**26, case.tokens * (case.width + case.experts)) * 48
        weights = case.experts * case.expert_weights * size
        activations = case.buffer_rows * (8 * case.hidden + 12 * case.width)
        return int((2.2 if size == 2 else 3) * weights + activations)

    def compile_tasks(self) -> list["Task"]:
        """Tasks that fill the compilers' caches for this one."""
        suite, self = SUITES[self.suite], self._replace(profile=False)
        if not suite.has_experts:
            return [self._replace(share=(0, 1))]
        kind = suite.contenders[self.contender]
        # One config at full size reaches the kernels that have no autotuner.
        first = [self._replace(share=FIRST_CONFIG)] if kind.shares > 1 else []
        return first + [
            self._replace(case=case, share=(index, kind.shares))
            for case in kind.compiles_like(self.case)
            for index in range(kind.shares)
        ]
