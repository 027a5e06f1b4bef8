"""Launches the extension's row kernels."""

import torch
from torch import Tensor

from switch_kernels.kernels.launch import Launcher
from switch_kernels.kernels.strides import as_rows

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}  # `Dtype` in csrc/rows.h


def _launch(
    launcher: Launcher, name: str, matrices: tuple[Tensor | None, ...], vectors: tuple[Tensor, ...]
) -> None:
    """Passes the tensors' addresses, each matrix's dtype, row count and stride, and the width."""
    tensors: list[Tensor | None] = []
    layouts = []
    for matrix in matrices:
        rows, count, stride = (None, 0, 0) if matrix is None else as_rows(matrix)
        tensors.append(rows)
        layouts.append((0 if rows is None else _DTYPES[rows.dtype], count, stride))
    width = matrices[0].shape[-1]  # type: ignore[union-attr]
    launcher.extension(name, (*tensors, *[v.contiguous() for v in vectors]), *layouts, width)


def gather(
    launcher: Launcher, out: Tensor, source: Tensor, index: Tensor, dtype: torch.dtype
) -> None:
    """`out = source[index]`, with zeros where the index names no row."""
    _launch(launcher, "gather", (out, source), (index,))


def combine(
    launcher: Launcher,
    out: Tensor,
    source: Tensor,
    slot: Tensor,
    gate: Tensor,
    residual: Tensor | None,
) -> None:
    """`out = gate * source[slot] + residual`."""
    _launch(launcher, "combine", (out, source, residual), (slot, gate))


def combine_backward(
    launcher: Launcher,
    out: tuple[Tensor, Tensor],
    grad: Tensor,
    expert_out: Tensor,
    gate: Tensor,
    slot: Tensor,
    token: Tensor,
) -> None:
    """Fills the gradients of `expert_out` and the gate."""
    _launch(launcher, "combine_backward", (out[0], grad, expert_out), (out[1], gate, slot, token))
