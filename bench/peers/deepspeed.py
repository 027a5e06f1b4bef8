"""DeepSpeed's top-1 gate with sparse routes. Its router is always fp32."""

from typing import Any

import torch
from torch import Tensor

from bench.cases import Case
from bench.peers import loading
from bench.peers.base import Contender, Routed


class DeepSpeed(Contender):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.moe = loading.load("deepspeed.moe.sharded_moe")

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        logits = x.float() @ weight.float().T
        aux_loss, capacity, _, expert, rank, gate, _ = self.moe.top1gating(
            logits, self.factor or self.experts, 0, use_rts=False, sparse_routes=True
        )
        capacity = int(capacity)
        slots = self.moe._route_slots(expert, rank, self.experts, capacity)
        return Routed(gate, aux_loss, (slots, capacity))

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return self.moe._sparse_encode(x.to(self.dtype), plan[0], self.experts, plan[1])

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return self.moe._sparse_decode(expert_out.flatten(0, 1), plan[0], gate, self.tokens)
