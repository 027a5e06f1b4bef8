"""Calls the extension's row kernels, which take addresses and sizes."""

import torch
from torch import Tensor

from switch_kernels import backend
from switch_kernels.kernels.strides import as_rows

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}  # `Dtype` in csrc/rows.h


def _rows(tensor: Tensor) -> tuple[Tensor, tuple[int, int, int, int]]:
    """The memory, to keep alive until the launch, and the extension's description of it."""
    tensor, count, stride = as_rows(tensor)
    return tensor, (tensor.data_ptr(), _DTYPES[tensor.dtype], count, stride)


def gather(out: Tensor, source: Tensor, index: Tensor, dtype: torch.dtype) -> None:
    """`out = source[index]`, with zeros where the index names no row."""
    source, source_rows = _rows(source)
    index = index.contiguous()
    backend.extension().gather(
        _rows(out)[1], source_rows, index.data_ptr(), out.shape[-1], backend.stream(out.device)
    )


def combine(
    out: Tensor, source: Tensor, slot: Tensor, gate: Tensor, residual: Tensor | None
) -> None:
    """`out = gate * source[slot] + residual`."""
    source, source_rows = _rows(source)
    residual, residual_rows = (None, None) if residual is None else _rows(residual)
    slot, gate = slot.contiguous(), gate.contiguous()
    backend.extension().combine(
        _rows(out)[1],
        source_rows,
        slot.data_ptr(),
        gate.data_ptr(),
        residual_rows,
        out.shape[-1],
        backend.stream(out.device),
    )


def combine_backward(
    out: tuple[Tensor, Tensor],
    grad: Tensor,
    expert_out: Tensor,
    gate: Tensor,
    slot: Tensor,
    token: Tensor,
) -> None:
    """Fills the gradients of `expert_out` and the gate."""
    grad_expert_out, grad_gate = out
    grad, grad_rows = _rows(grad)
    expert_out, expert_rows = _rows(expert_out)
    gate, slot, token = gate.contiguous(), slot.contiguous(), token.contiguous()
    backend.extension().combine_backward(
        _rows(grad_expert_out)[1],
        grad_gate.data_ptr(),
        grad_rows,
        expert_rows,
        gate.data_ptr(),
        slot.data_ptr(),
        token.data_ptr(),
        grad_expert_out.shape[-1],
        backend.stream(grad.device),
    )
