"""The index-based PyTorch that one would write for `torch.compile`, with a padded buffer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.cases import Case
from bench.data import Weights
from bench.peers.base import Contender, Routed
from bench.peers.layer import ACTIVATE, LayerContender


def _assign(expert: Tensor, experts: int, capacity: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each choice's slot, each slot's choice and the experts' counts. Past the end means none."""
    chosen = torch.arange(experts, device=expert.device)[:, None] == expert
    queued = chosen.cumsum(1, dtype=torch.int32)
    rank = queued.gather(0, expert[None])[0] - 1
    rows = experts * capacity
    slot = torch.where(rank < capacity, expert * capacity + rank, rows)
    position = torch.arange(len(expert), device=expert.device)
    choice = position.new_full((rows + 1,), len(expert)).scatter(0, slot, position)[:rows]
    return slot, choice, queued[:, -1]


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows[index.clamp(max=len(rows) - 1)] * (index < len(rows))[..., None]


class Indexing(Contender):
    """A 16-bit router, and none of the reference's care for padding, groups or NaN."""

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        probs = F.linear(x.to(self.dtype), weight.to(self.dtype)).softmax(-1, dtype=torch.float32)
        gate, expert = probs.max(-1)
        slot, token, counts = _assign(expert, self.experts, self.capacity)
        return Routed(gate, self.aux_loss(probs, counts), (slot, token))

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return _take(x.to(self.dtype), plan[1]).view(self.experts, self.capacity, -1)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return (gate[:, None] * _take(expert_out.flatten(0, 1), plan[0])).to(self.dtype)


class PaddedLayer(LayerContender):
    """`bmm` experts. Without a top-1 capacity it is told the least that drops nothing."""

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        super().__init__(case, weights, busiest)
        self.drops = case.capacity_factor is not None and case.top_k == 1
        self.capacity = case.capacity if self.drops else -(-busiest // 8) * 8

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        case, (x, w_in, w_out) = self.case, self.cast(x, *self.weights[1:])
        gate, expert = self.choose(x)
        slot, choice, _ = _assign(expert.flatten(), case.experts, self.capacity)
        buffer = _take(x, choice // case.top_k).view(case.experts, self.capacity, -1)
        out = ACTIVATE[case.activation](buffer @ w_in.mT) @ w_out.mT
        rows = _take(out.flatten(0, 1), slot.view_as(expert))
        return ((gate[..., None] * rows).sum(1, dtype=self.dtype),)
