"""What the benchmark asks of a contender."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.cases import PRECISIONS, Case


class Routed(NamedTuple):
    """`gate` has whatever shape the contender's `combine` takes, and `plan` its indices."""

    gate: Tensor
    aux_loss: Tensor
    plan: Any


class Contender(ABC):
    """One way to route the tokens of a case. Its buffer is `[N, C, d]`, or packed `[T, d]`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.tokens, self.experts, self.capacity = case.tokens, case.experts, case.capacity
        self.factor = case.capacity_factor
        self.dtype = PRECISIONS[case.precision][2]

    @abstractmethod
    def route(self, x: Tensor, weight: Tensor) -> Routed: ...

    @abstractmethod
    def dispatch(self, x: Tensor, plan: Any) -> Tensor: ...

    @abstractmethod
    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor: ...

    def route_and_dispatch(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Routed]:
        routed = self.route(x, weight)
        return self.dispatch(x, routed.plan), routed

    def routing_step(self, x: Tensor, weight: Tensor, expert_out: Tensor) -> tuple[Tensor, ...]:
        """The buffer, y and the aux loss. Combine gets a buffer of its own."""
        buffer, (gate, aux_loss, plan) = self.route_and_dispatch(x, weight)
        return buffer, self.combine(expert_out, gate, plan), aux_loss

    def aux_loss(self, probs: Tensor, counts: Tensor) -> Tensor:
        """For contenders that bring none."""
        return (probs.sum(0) * counts).sum() * (self.experts / self.tokens**2)
