"""TransformerEngine's Triton permutation, and a dropless layer of it and torch's `grouped_mm`."""

import functools
import sys
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.cases import Case
from bench.data import Weights
from bench.peers import loading
from bench.peers.layer import ACTIVATE, LayerContender


@functools.cache
def _load(device: torch.device) -> ModuleType:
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


class Permutation:
    """Moves tokens to and from a buffer of `rows` rows. Choices and gates are dense, `[T, N]`."""

    def __init__(self, case: Case, rows: int, device: torch.device) -> None:
        self.te = _load(device)
        self.sizes = (case.tokens, case.experts, rows)

    def row_ids(self, chosen: Tensor) -> Tensor:
        return self.te.make_row_id_map(chosen, *self.sizes)

    def permute(self, x: Tensor, row_ids: Tensor) -> Tensor:
        return _Permute.apply(x, row_ids, self)

    def unpermute(self, rows: Tensor, gate: Tensor, row_ids: Tensor) -> Tensor:
        return _Unpermute.apply(rows, gate, row_ids, self)

    def merge(self, rows: Tensor, gate: Tensor | None, row_ids: Tensor) -> Tensor:
        sizes = (*self.sizes[:2], rows.shape[1])
        return self.te.unpermute_with_mask_map(rows, row_ids, gate, None, None, *sizes)[0]


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, row_ids: Tensor, peer: Permutation) -> Tensor:
        ctx.row_ids, ctx.peer = row_ids, peer
        sizes = (*peer.sizes, x.shape[1])
        return peer.te.permute_with_mask_map(x, row_ids, None, None, None, *sizes, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.peer.merge(grad, None, ctx.row_ids), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, gate: Tensor, row_ids: Tensor, peer: Permutation) -> Tensor:
        ctx.save_for_backward(row_ids, rows, gate)
        ctx.peer = peer
        return peer.merge(rows, gate, row_ids)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        backward = ctx.peer.te.unpermute_with_mask_map_bwd_with_merging_probs
        return *backward(grad, *ctx.saved_tensors, None, *ctx.peer.sizes, grad.shape[1]), None, None


class TEGroupedLayer(LayerContender):
    """As in Megatron-Core, a compiler fuses SwiGLU's two steps."""

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        super().__init__(case, weights, busiest)
        self.permutation = Permutation(case, case.choices, weights.router.device)
        self.activate = ACTIVATE[case.activation]
        if case.activation == "swiglu" and weights.router.is_cuda:
            self.activate = torch.compile(self.activate, dynamic=False)

    @staticmethod
    def compiles_like(case: Case) -> list[Case]:
        """The permutation does not depend on the experts, nor the activation on the width."""
        narrow = [case.but(width=64)] if case.activation == "swiglu" else []
        return [case.but("relu", d_ff=64), *narrow]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        x, w_in, w_out = self.cast(x, *self.weights[1:])
        gate, expert = self.choose(x)
        zeros = gate.new_zeros(len(x), self.case.experts)
        chosen = torch.zeros_like(zeros, dtype=torch.bool).scatter_(1, expert, True)
        offsets = chosen.sum(0).cumsum(0, dtype=torch.int32)
        row_ids = self.permutation.row_ids(chosen)
        hidden = F.grouped_mm(self.permutation.permute(x, row_ids), w_in.mT, offs=offsets)
        out = F.grouped_mm(self.activate(hidden), w_out.mT, offs=offsets)
        return (self.permutation.unpermute(out, zeros.scatter_(1, expert, gate), row_ids),)
