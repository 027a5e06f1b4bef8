"""Lets N separate parameters serve as one `[N, ...]` tensor, without a copy on each step."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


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
            and type(parameters[0]) is torch.nn.Parameter
            and list(map(Tensor.data_ptr, parameters)) == self._addresses
        )

    def view(self, like: Tensor) -> Tensor:
        """The whole allocation."""
        return like.new_empty(0).set_(self._storage(), 0, *self._layout)  # type: ignore[arg-type]


def stacked(parameters: Sequence[Tensor], stack: Stack | None) -> Tensor:
    """`torch.stack(parameters)`, which copies only if they have been moved out of their stack."""
    if stack is None or not stack.holds(parameters):
        return torch.stack(list(parameters))
    if torch.is_grad_enabled():
        return _Alias.apply(stack, *parameters)
    return stack.view(parameters[0])
