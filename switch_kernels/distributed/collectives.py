"""Differentiable collectives over the dimensions of a mesh, whose last one holds the experts."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import DeviceMesh

from switch_kernels.runtime import private


def exchange(
    rows: Tensor,
    mesh: DeviceMesh,
    sent: list[int] | None = None,
    received: list[int] | None = None,
) -> Tensor:
    """Sends each rank of the expert dimension its run of `rows`. Runs are equal by default."""
    return private.all_to_all(rows.contiguous(), received, sent, mesh.get_group(mesh.ndim - 1))


def gather_replicas(rows: Tensor, mesh: DeviceMesh) -> Tensor:
    """The `[R, width]` rows of all ranks that hold this rank's experts, in the mesh's order."""
    for dim in reversed(range(mesh.ndim - 1)):
        rows = private.all_to_all(rows.repeat(mesh.size(dim), 1), None, None, mesh.get_group(dim))
    return rows


def reduce(values: Tensor, mesh: DeviceMesh, op: str = "sum") -> Tensor:
    """Reduces over all ranks of the mesh. A sum's gradient is the sum of the ranks' gradients."""
    for dim in range(mesh.ndim):
        values = private.all_reduce(values, op, mesh.get_group(dim))
    return values


def depend_on(rows: Tensor, *anchors: Tensor) -> Tensor:
    """`rows`, which need a gradient if any of the `anchors` does.

    Otherwise this rank's backward would skip a collective in which the others wait for it.
    """
    if rows.requires_grad or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return rows
    return _DependOn.apply(rows, *anchors)


class _DependOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *anchors: Tensor) -> Tensor:
        ctx.no_grads = [None for _ in anchors]
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *ctx.no_grads
