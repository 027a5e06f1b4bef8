"""Dispatch and combine in plain PyTorch, for checked arguments."""

import functools

import torch
from torch import Tensor
from torch.nn import functional as F

from switch_kernels.options import compute_dtype
from switch_kernels.routing import Routing


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Each row's token. With several choices, their gradients are summed in order, in fp32."""
    dtype, rows = compute_dtype(x), routing.token.numel()
    if routing.top_k == 1:
        return _take_rows(x, routing.token).to(dtype)
    x = x.reshape(-1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32))
    copies, slot = torch.stack([x] * routing.top_k, 1).to(dtype), routing.slot
    buffer = copies.new_zeros(rows + 1, x.shape[1])  # the extra row absorbs choices without a slot
    buffer[torch.where((slot >= 0) & (slot < rows), slot, rows)] = copies
    return buffer[:rows].view(*routing.token.shape, x.shape[1])


def combine(expert_out: Tensor, routing: Routing, residual: Tensor | None) -> Tensor:
    """The gated sum of each token's rows, in the order of its choices."""
    slot = routing.slot.view(*routing.shape, routing.top_k)
    gate = torch.where(slot >= 0, routing.gate.view(slot.shape), 0)
    y = gate.unsqueeze(-1) * _take_rows(expert_out, slot)
    y = y.squeeze(-2) if routing.top_k == 1 else functools.reduce(torch.add, y.unbind(-2))
    if residual is None:
        return y.to(expert_out.dtype)
    return (y + residual).to(torch.promote_types(expert_out.dtype, residual.dtype))


def _take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Row `index` of the flattened source, or zeros where the index names no row."""
    source = source.reshape(-1, source.shape[-1])
    found = (index >= 0) & (index < source.shape[0])
    # A row of zeros for the others to take: on a CPU that is much quicker than masking.
    padded = F.pad(source, (0, 0, 0, 1))
    rows = padded.index_select(0, torch.where(found, index, source.shape[0]).reshape(-1))
    return rows.view(*index.shape, source.shape[1])
