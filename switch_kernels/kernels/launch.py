"""Launches kernels, and notes each launch so that `replay.py` can repeat it.

`kernel[grid](...)` binds and specializes every argument on each call. The Triton kernels here all
take tensors, then numbers that are never specialized, then constants, so a short key finds the
compiled kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from switch_kernels.runtime import backend
from switch_kernels.runtime.backend import Step

Tensors = tuple[Tensor | None, ...]

compiled_kernels: dict[tuple[Any, ...], backend.Compiled] = {}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, compiling once for all values of the `tl.int32` parameters."""
    sizes = [name for name, kind in function.__annotations__.items() if kind is tl.int32]
    return triton.jit(function, do_not_specialize=sizes)


class Launcher:
    """The launches of one op, on its device's current stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.limits = backend.limits(device)
        self.steps: list[tuple[Step, Tensors]] = []
        self.scratches: list[Tensor] = []

    def scratch(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory that passes results from one launch to the next."""
        self.scratches.append(torch.empty(shape, dtype=dtype, device=self.device))
        return self.scratches[-1]

    def triton(
        self,
        function: Any,
        programs: int,
        tensors: Tensors,
        numbers: tuple[float, ...],
        **constants: Any,
    ) -> None:
        """Runs a Triton kernel on a one-dimensional grid."""
        if programs == 0:
            return
        kinds = [None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors]
        key = (id(function), self.device, *kinds, *constants.values())
        compiled = compiled_kernels.get(key)
        if compiled is None:
            compiled = backend.compile_kernel(function, tensors + numbers, constants, self.device)
            compiled_kernels[key] = compiled
        self._run(compiled(programs, numbers), tensors)

    def extension(self, name: str, tensors: Tensors, *sizes: Any) -> None:
        """Runs a function of the extension, which takes addresses, sizes and a stream."""
        function = getattr(backend.extension(), name)

        def step(tensors: Any, stream: int) -> None:
            function(*[0 if t is None else t.data_ptr() for t in tensors], *sizes, stream)

        self._run(step, tensors)

    def _run(self, step: Step, tensors: Tensors) -> None:
        step(tensors, backend.stream(self.device))
        self.steps.append((step, tensors))


def cdiv(size: int, block: int) -> int:
    """How many blocks cover `size`. Triton's own costs microseconds on the host."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least one that covers `size`."""
    return 1 << max(0, size - 1).bit_length()


def block_for(size: int, most: int = 1 << 30) -> int:
    """The power of two that covers `size`, from 16 (the least that `tl.dot` takes) to `most`."""
    return max(16, min(most, power_of_two(size)))
