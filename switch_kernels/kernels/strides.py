"""Brings tensors of any strides into the forms that the kernels read."""

from torch import Tensor


def as_rows(tensor: Tensor) -> tuple[Tensor, int, int]:
    """`[..., width]` as evenly spaced, contiguous rows: the memory, the row count and the stride.

    Copies only what has no such form. Hold on to the returned tensor until the launch.
    """
    width = tensor.shape[-1]
    count = tensor.numel() // width
    if tensor.is_contiguous():
        return tensor, count, width
    rows = tensor.reshape(count, width)
    if rows.stride(1) == 1 or width == 1:
        return rows, count, rows.stride(0)
    if rows.stride(0) == 0:  # as from `y.sum().backward()`: one row stands for all
        return rows[0].contiguous(), count, 0
    return rows.contiguous(), count, width


def dense(tensor: Tensor | None) -> Tensor | None:
    """A small optional tensor, contiguous."""
    return None if tensor is None else tensor.contiguous()
