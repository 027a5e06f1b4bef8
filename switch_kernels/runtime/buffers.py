"""Tensors as a plan sees them: shapes, strides, dtypes and alignment, and no data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch


class Blank(NamedTuple):
    """A tensor that an op is to make: contiguous, or so with its last two dimensions swapped."""

    shape: Sequence[int]
    dtype: torch.dtype
    transposed: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        if self.transposed:
            return _swapped(dense_strides(_swapped(self.shape)))
        return dense_strides(self.shape)


class Buffer(NamedTuple):
    """The `place`-th value of a running plan. With a `block`, it is a descriptor of such blocks."""

    place: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool  # starts at a multiple of 16 bytes
    block: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def suits_descriptor(self) -> bool:
        """Whether the tensor memory accelerator can address it."""
        *outer, last = self.strides
        steps = [stride * self.dtype.itemsize for stride in outer]
        fits = all(0 < step < 2**33 and step % 16 == 0 for step in steps)
        return (
            self.aligned and last == 1 and fits and 0 < min(self.shape) <= max(self.shape) < 2**30
        )

    @property
    def transposed(self) -> "Buffer":
        """With the last two dimensions swapped."""
        return self._replace(shape=_swapped(self.shape), strides=_swapped(self.strides))

    def as_rows(self) -> "Buffer | None":
        """`[..., width]` as `[rows, width]`, if the rows are contiguous and evenly spaced."""
        *leading, width = self.shape
        if width > 1 and self.strides[-1] != 1:
            return None
        count, stride = 1, width
        for size, step in zip(reversed(leading), self.strides[-2::-1], strict=True):
            if size != 1:
                stride = step if count == 1 else stride
                if step != count * stride:
                    return None
                count *= size
        return Buffer(self.place, (count, width), (stride, 1), self.dtype, self.aligned)


def _swapped(values: Sequence[int]) -> tuple[int, ...]:
    return *values[:-2], values[-1], values[-2]


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def cdiv(size: int, block: int) -> int:
    """How many blocks cover `size`. Triton's own costs microseconds on the host."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least one that covers `size`."""
    return 1 << max(0, size - 1).bit_length()


def block_for(size: int, most: int = 1 << 30) -> int:
    """The power of two that covers `size`, from 16 (the least that `tl.dot` takes) to `most`."""
    return max(16, min(most, power_of_two(size)))
