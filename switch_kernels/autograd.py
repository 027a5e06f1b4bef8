"""The hand-written backward passes, as thin Functions over the ops."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.autograd.function import FunctionCtx

from switch_kernels import ops

Grads = tuple[Tensor | None, ...]


def apply(function: type[Function], *args: Any) -> Any:
    """`function.apply`, without its host time where nothing is differentiated, as in decoding."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return function.apply(*args)
    return function.forward(FunctionCtx(), *args)


def _refuse_second_derivative() -> None:
    # `once_differentiable` stays silent when the incoming gradient is a constant, and the second
    # derivative would then come out as zero.
    if torch.is_grad_enabled():
        raise RuntimeError(
            "switch_kernels has no second derivative, so its backward pass cannot run with "
            "create_graph=True. The functions in switch_kernels.reference can."
        )


class Route(Function):
    """`Routing`'s tensors, followed by the buffer if a dtype is given for it.

    Without a weight, x holds the logits. With a seed, the router's input is jittered.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mask: Tensor | None,
        capacity: int,
        groups: int,
        by_gate: bool,
        packed: bool,
        seed: Tensor | None,
        jitter: float,
        buffer_dtype: torch.dtype | None,
    ) -> tuple[Tensor, ...]:
        out = ops.route(x, weight, bias, mask, capacity, groups, by_gate, packed, seed, jitter)
        expert, _, slot, token, logits, counts = out[:6]
        ctx.set_materialize_grads(False)
        if weight is None:
            ctx.save_for_backward(logits, expert, counts)
            ctx.shape, ctx.dtype = x.shape, x.dtype
        else:
            ctx.save_for_backward(logits, expert, counts, x, weight, slot, seed)
            ctx.jitter, ctx.masked = jitter, mask is not None
        if buffer_dtype is None:
            return tuple(out)
        return (*out, ops.gather(x, token, buffer_dtype))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        _refuse_second_derivative()
        logits, expert, counts, *router = ctx.saved_tensors
        # gate, logits, prob_sum, aux_loss and z_loss are the differentiable fields.
        routing = (logits, expert, counts, grads[1], grads[4], grads[8], grads[9], grads[10])
        if not router:
            return (ops.logits_backward(*routing, ctx.dtype).view(ctx.shape), *[None] * 10)
        x, weight, slot, seed = router
        need_x, need_weight, need_bias = ctx.needs_input_grad[:3]
        grad_buffer = grads[11] if len(grads) > 11 else None
        grad_logits, grad_x, grad_weight = ops.route_backward(
            x,
            weight,
            slot,
            grad_buffer,
            seed,
            ctx.jitter,
            ctx.masked,
            need_x,
            need_weight,
            *routing,
        )
        return (
            grad_x if need_x else None,
            grad_weight if need_weight else None,
            grad_logits.sum(0, dtype=torch.float32) if need_bias else None,
            *[None] * 8,
        )


class Dispatch(Function):
    """A gather by `token`, whose gradient is a gather by `slot`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token: Tensor, slot: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(slot)
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return ops.gather(x, token, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        _refuse_second_derivative()
        (slot,) = ctx.saved_tensors
        return ops.gather(grad, slot, ctx.dtype).view(ctx.shape), None, None, None


class Combine(Function):
    """`gate * expert_out[slot] + residual`."""

    @staticmethod
    def forward(
        ctx: Any,
        expert_out: Tensor,
        gate: Tensor,
        residual: Tensor | None,
        slot: Tensor,
        token: Tensor,
        shape: tuple[int, ...],
    ) -> Tensor:
        ctx.save_for_backward(expert_out, gate, slot, token)
        shaped_slot = slot if len(shape) == 1 else slot.view(shape)
        return ops.combine(expert_out, shaped_slot, gate, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        _refuse_second_derivative()
        grad_expert_out, grad_gate = ops.combine_backward(grad, *ctx.saved_tensors)
        grad_residual = grad if ctx.needs_input_grad[2] else None
        return grad_expert_out, grad_gate, grad_residual, None, None, None


class GroupedLinear(Function):
    """`rows @ weight[i].T` over each expert's rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight, offsets)
        return ops.grouped_matmul(rows, weight, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        _refuse_second_derivative()
        rows, weight, offsets = ctx.saved_tensors
        need_rows, need_weight, _ = ctx.needs_input_grad
        return (
            ops.grouped_matmul(grad, weight.mT, offsets) if need_rows else None,
            ops.grouped_outer(grad, rows, offsets) if need_weight else None,
            None,
        )
