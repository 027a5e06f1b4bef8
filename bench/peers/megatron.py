"""Megatron-Core's routing, with its own permutation or with TransformerEngine's Triton kernels."""

import functools
import sys
import typing
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import typing_extensions
from torch import Tensor

from bench.cases import Case
from bench.peers import loading
from bench.peers.base import Contender, Routed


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


@functools.cache
def _te_permutation(device: torch.device) -> ModuleType:
    common = "transformer_engine.common.triton.permutation"
    supplied: dict[str, Any] = {
        common: loading.load_triton_file(common, device),
        "transformer_engine.pytorch.device": SimpleNamespace(te_device_type=lambda: device.type),
    }
    sys.modules.update(supplied)
    try:
        return loading.load_triton_file("transformer_engine.pytorch.triton.permutation", device)
    finally:
        for name in supplied:
            del sys.modules[name]


class TEPermutation(Megatron):
    """Lacks TE's fused router, which needs its binary."""

    packs_without_capacity = True

    def __init__(self, case: Case, device: torch.device) -> None:
        self.te = _te_permutation(device)
        super().__init__(case, device)
        self.shape = (self.experts, self.capacity) if self.factor else (self.tokens,)
        self.rows = torch.Size(self.shape).numel()

    def _plan(self, chosen: Tensor) -> Any:
        return self.te.make_row_id_map(chosen, self.tokens, self.experts, self.rows)

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return _Permute.apply(x.to(self.dtype), plan, self).view(*self.shape, -1)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return _Unpermute.apply(expert_out.flatten(0, -2), gate, plan, self)

    def unpermute(self, rows: Tensor, gate: Tensor | None, row_ids: Tensor) -> Tensor:
        sizes = (self.tokens, self.experts, rows.shape[1])
        return self.te.unpermute_with_mask_map(rows, row_ids, gate, None, None, *sizes)[0]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_ids: Tensor, peer: TEPermutation) -> Tensor:
        ctx.row_ids, ctx.peer = row_ids, peer
        sizes = (peer.tokens, peer.experts, peer.rows, x.shape[1])
        return peer.te.permute_with_mask_map(x, row_ids, None, None, None, *sizes, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.peer.unpermute(grad, None, ctx.row_ids), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, gate: Tensor, row_ids: Tensor, peer: TEPermutation
    ) -> Tensor:
        ctx.save_for_backward(row_ids, rows, gate)
        ctx.peer = peer
        return peer.unpermute(rows, gate, row_ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        peer = ctx.peer
        sizes = (peer.tokens, peer.experts, peer.rows, grad.shape[1])
        backward = peer.te.unpermute_with_mask_map_bwd_with_merging_probs
        return *backward(grad, *ctx.saved_tensors, None, *sizes), None, None
