"""The package, its reference, and the index-based PyTorch that one would write for a compiler."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import switch_kernels as sk
from bench.peers.base import Contender, Routed
from switch_kernels.functional import dispatch_with_jitter


class Kernels(Contender):
    api: Any = sk
    packs_without_capacity = True

    def _options(self) -> dict[str, Any]:
        return {"capacity_factor": self.factor, "layout": "padded" if self.factor else "packed"}

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        routing = self.api.route(x, weight, **self._options())
        return Routed(routing.gate, routing.aux_loss, routing)

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return self.api.dispatch(x, plan)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        routing = plan if gate is plan.gate else dataclasses.replace(plan, gate=gate)
        return self.api.combine(expert_out, routing)

    def route_and_dispatch(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Routed]:
        buffer, routing = self.api.route_and_dispatch(x, weight, **self._options())
        return buffer, Routed(routing.gate, routing.aux_loss, routing)


class Jittered(Kernels):
    """As the layer routes in training, with the paper's jitter. For the audit."""

    def route_and_dispatch(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Routed]:
        buffer, routing = dispatch_with_jitter(x, weight, None, 0.01, **self._options())
        return buffer, Routed(routing.gate, routing.aux_loss, routing)


class Reference(Kernels):
    api = sk.reference


class Indexing(Contender):
    """A 16-bit router, and none of the reference's care for padding, groups or NaN."""

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        probs = F.linear(x.to(self.dtype), weight.to(self.dtype)).softmax(-1, dtype=torch.float32)
        gate, expert = probs.max(-1)
        chosen = torch.arange(self.experts, device=x.device)[:, None] == expert
        queued = chosen.cumsum(1, dtype=torch.int32)
        rank = queued.gather(0, expert[None])[0] - 1
        rows = self.experts * self.capacity
        slot = torch.where(rank < self.capacity, expert * self.capacity + rank, rows)
        position = torch.arange(self.tokens, device=x.device)
        token = position.new_full((rows + 1,), self.tokens).scatter(0, slot, position)[:rows]
        return Routed(gate, self.aux_loss(probs, queued[:, -1]), (slot, token))

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return _take(x.to(self.dtype), plan[1]).view(self.experts, self.capacity, -1)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return (gate[:, None] * _take(expert_out.flatten(0, 1), plan[0])).to(self.dtype)


def _take(rows: Tensor, index: Tensor) -> Tensor:
    return rows[index.clamp(max=len(rows) - 1)] * (index < len(rows))[:, None]
