"""Megatron-Core's routing, with its own permutation or with TransformerEngine's Triton kernels."""

import typing
from typing import Any

import torch
import typing_extensions
from torch import Tensor

from bench.cases import Case
from bench.peers import loading
from bench.peers.base import Contender, Routed
from bench.peers.transformer_engine import Permutation


class Megatron(Contender):
    """With a 16-bit router, its fastest setting."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        vars(typing).setdefault("override", typing_extensions.override)  # new in Python 3.12
        self.moe = loading.load("megatron.core.transformer.moe.moe_utils")
        if self.factor:
            self.capacity = self.moe.get_capacity(self.tokens, self.experts, self.factor)

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        moe = self.moe
        logits = moe.router_gating_linear(x, weight, None, self.dtype)
        gate, chosen = moe.topk_routing_with_score_function(logits, 1, use_pre_softmax=True)
        probs = logits.softmax(-1, dtype=torch.float32)
        aux_loss = moe.switch_load_balancing_loss_func(
            probs, chosen.sum(0), self.tokens, 1, self.experts, 1.0
        )
        if self.factor:
            gate, chosen = moe.apply_router_token_dropping(
                gate, chosen, 1, self.factor, "probs", True
            )
        return Routed(gate, aux_loss, self._plan(chosen))

    def _plan(self, chosen: Tensor) -> Any:
        return [chosen]

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        rows = self.experts * self.capacity
        x = x.to(self.dtype)
        buffer, _, order, *_ = self.moe.permute(x, plan[0], num_out_tokens=rows, drop_and_pad=True)
        plan[1:] = [order]  # Megatron sorts here, and `combine` needs the result
        return buffer.view(self.experts, self.capacity, -1)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        chosen, order = plan
        shape = (self.tokens, expert_out.shape[-1])
        return self.moe.unpermute(
            expert_out.flatten(0, 1), order, shape, gate, chosen, drop_and_pad=True
        )


class MegatronWithTE(Megatron):
    """Lacks TE's fused router, which needs its binary."""

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.shape = (self.experts, self.capacity) if self.factor else (self.tokens,)
        self.permutation = Permutation(case, torch.Size(self.shape).numel(), device)

    def _plan(self, chosen: Tensor) -> Any:
        return self.permutation.row_ids(chosen)

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return self.permutation.permute(x.to(self.dtype), plan).view(*self.shape, -1)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return self.permutation.unpermute(expert_out.flatten(0, -2), gate, plan)
