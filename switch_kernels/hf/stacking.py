"""Lets N separate parameters serve as one `[N, ...]` tensor, without a copy on each step."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from switch_kernels import checks


class _Alias(torch.autograd.Function):
    """The stack that the parameters already form. Its gradient is handed out as views."""

    @staticmethod
    def forward(ctx: Any, stack: "Stack", *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(*parameters)
        return stack.view(parameters[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if a parameter has changed since the forward pass
        return None, *grad.unbind()


class Stack:
    """Moves parameters of one shape into one allocation, side by side.

    Each gets a storage object of its own over its part. Code that saves checkpoints takes tensors
    with a common storage for tied weights, and would drop or copy them.
    """

    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, parameters: Sequence[Tensor]) -> None:
        stacked = torch.stack(list(parameters)).contiguous()
        storage, size = stacked.untyped_storage(), stacked[0].nbytes
        for index, parameter in enumerate(parameters):
            part = storage[index * size : (index + 1) * size]
            parameter.data = stacked.new_empty(0).set_(
                part, 0, parameter.shape, stacked.stride()[1:]
            )
        self._layout = (stacked.shape, stacked.stride())
        self._addresses = [stacked.data_ptr() + index * size for index in range(len(parameters))]
        # The parts keep the allocation alive, and it must go when they are replaced.
        self._storage = weakref.ref(storage)

    def holds(self, parameters: Sequence[Tensor]) -> bool:
        """Whether these are still the parts of the allocation."""
        return (
            self._storage() is not None
            and set(map(type, parameters)) == {Parameter}
            and list(map(Tensor.data_ptr, parameters)) == self._addresses
            and all(map(Tensor.is_contiguous, parameters))
        )

    def view(self, like: Tensor) -> Tensor:
        """The whole allocation."""
        return like.new_empty(0).set_(self._storage(), 0, *self._layout)  # type: ignore[arg-type]

    def alias(self, parameters: Sequence[Tensor]) -> Tensor:
        """`torch.stack(parameters)` without a copy, for parameters that this holds."""
        if torch.is_grad_enabled():
            return _Alias.apply(self, *parameters)
        return self.view(parameters[0])


def alike(weights: Sequence[Tensor]) -> bool:
    """Whether these are floats of one class, shape, dtype and device."""
    kinds = {(type(w), w.shape, w.dtype, w.device) for w in weights}
    return len(kinds) == 1 and weights[0].dtype in checks.FLOATS


def restacked(parameters: Sequence[Tensor], stack: Stack | None) -> Stack | None:
    """`stack` if it holds these parameters, else a new one, or `None` if they cannot move."""
    if stack is not None and stack.holds(parameters):
        return stack
    if not alike(parameters) or len(set(map(id, parameters))) < len(parameters):
        return None
    first = parameters[0]
    if type(first) is not Parameter or first.is_meta:
        return None
    shared = first.is_cpu and first.is_shared()  # with other processes
    return None if shared else Stack(parameters)
