"""Launches Triton kernels with little host time.

`kernel[grid](...)` binds and specializes every argument on each call. The kernels here all take
tensors, then int32 sizes that are never specialized, then constants, so a short key finds the
compiled kernel.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from switch_kernels import backend

_compiled: dict[tuple[Any, ...], backend.Launch] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiling once for all values of the `tl.int32` parameters."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


def launch(
    function: Any,
    programs: int,
    tensors: tuple[Tensor | None, ...],
    sizes: tuple[int, ...],
    **constants: Any,
) -> None:
    """Runs a one-dimensional grid on the current stream of the first tensor's device."""
    if programs == 0:
        return
    device = tensors[0].device  # type: ignore[union-attr]
    kinds = [None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors]
    key = (id(function), device, *kinds, *constants.values())
    args = tensors + sizes
    run = _compiled.get(key)
    if run is None:
        run = _compiled[key] = backend.compile_kernel(function, args, constants, device)
    run(programs, backend.stream(device), args)


def cdiv(size: int, block: int) -> int:
    """How many blocks cover `size`. Triton's own costs microseconds on the host."""
    return -(-size // block)


def block_for(size: int, most: int = 1 << 30) -> int:
    """The power of two that covers `size`, from 16 (the least that `tl.dot` takes) to `most`."""
    return min(most, 1 << (size - 1).bit_length()) if size > 16 else 16
