"""Dispatch and combine in plain PyTorch, for checked arguments."""

import torch
from torch import Tensor

from switch_kernels.options import compute_dtype
from switch_kernels.routing import Routing


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Each row's token. With several choices, their gradients are summed in fp32 or wider."""
    dtype = compute_dtype(x)
    if routing.top_k > 1:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
    return _take_rows(x, routing.token).to(dtype)


def combine(expert_out: Tensor, routing: Routing, residual: Tensor | None) -> Tensor:
    """The gated sum of each token's rows."""
    slot = routing.slot.view(*routing.shape, routing.top_k)
    gate = torch.where(slot >= 0, routing.gate.view(slot.shape), 0)
    y = gate.unsqueeze(-1) * _take_rows(expert_out, slot)
    y = y.squeeze(-2) if routing.top_k == 1 else y.sum(-2)
    if residual is None:
        return y.to(expert_out.dtype)
    return (y + residual).to(torch.promote_types(expert_out.dtype, residual.dtype))


def _take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Row `index` of the flattened source, or zeros where the index names no row."""
    source = source.reshape(-1, source.shape[-1])
    found = (index >= 0) & (index < source.shape[0])
    # A row of zeros for the others to take: on a CPU that is much quicker than masking.
    padded = torch.cat([source, source.new_zeros(1, source.shape[1])])
    rows = padded.index_select(0, torch.where(found, index, source.shape[0]).reshape(-1))
    return rows.view(*index.shape, source.shape[1])
