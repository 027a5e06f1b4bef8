"""MegaBlocks' Triton copies. Torch ops stand in for the sort and histogram of its extension."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.cases import Case
from bench.peers import loading
from bench.peers.base import Contender, Routed

_load = functools.cache(loading.load_triton_file)


class MegaBlocks(Contender):
    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.kernels = _load("megablocks.backend.kernels", device)
        self.ids = torch.arange(self.experts, dtype=torch.int16, device=device)

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        probs = F.linear(x.to(self.dtype), weight.to(self.dtype)).softmax(-1, dtype=torch.float32)
        gate, expert = probs.max(-1)
        in_order, order = expert.short().sort(stable=True)  # a narrow key needs few radix passes
        ends = torch.searchsorted(in_order, self.ids, right=True, out_int32=True)
        counts = ends.diff(prepend=ends.new_zeros(1))
        return Routed(gate, self.aux_loss(probs, counts), (order, ends))

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return _Gather.apply(x.to(self.dtype), plan, self)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        return _Scatter.apply(expert_out, gate, plan, self)

    def gather(self, x: Tensor, gate: Tensor | None, plan: Any) -> Tensor:
        return self.kernels.binned_gather(x, plan[0], gate, plan[1], self.capacity, 1)

    def scatter(self, buffer: Tensor, gate: Tensor | None, plan: Any) -> Tensor:
        return self.kernels.binned_scatter(buffer, plan[0], gate, plan[1], 1)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: Any, peer: MegaBlocks) -> Tensor:
        ctx.plan, ctx.peer = plan, peer
        return peer.gather(x, None, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.peer.scatter(grad, None, ctx.plan), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, gate: Tensor, plan: Any, peer: MegaBlocks) -> Tensor:
        ctx.save_for_backward(buffer, gate)
        ctx.plan, ctx.peer = plan, peer
        return peer.scatter(buffer, gate, plan)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        buffer, gate = ctx.saved_tensors
        grad_gate = ctx.peer.kernels.binned_scatter_wgrad(buffer, grad, *ctx.plan, 1)
        return ctx.peer.gather(grad, gate, ctx.plan), grad_gate, None, None
