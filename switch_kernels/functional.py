"""The public functions. They check their arguments and choose the kernels or the reference."""

from typing import Literal

import torch
from torch import Tensor

from switch_kernels import autograd, checks, options, reference
from switch_kernels.options import Plan
from switch_kernels.routing import Layout, Priority, Routing
from switch_kernels.runtime import backend


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    capacity_factor: float | None = 1.25,
    capacity: int | None = None,
    mask: Tensor | None = None,
    group_size: int | None = None,
    priority: Priority = "position",
    layout: Layout = "padded",
) -> Routing:
    """Chooses an expert and a slot for each token, from the logits `x @ weight.T + bias`.

    Args:
        x: `[..., d]` tokens.
        weight: `[N, d]`, with any strides.
        bias: `[N]`.
        capacity_factor: Sets the slots per expert, as in `expert_capacity`. `None` drops nothing
            and needs the packed layout.
        capacity: The slots per expert and group. Wins over the factor.
        mask: Bool or integer, in x's leading shape. True marks a real token.
        group_size: The capacity applies to each run of this many tokens.
        priority: Who gets a slot first: earlier tokens, or those with the largest gate. With
            `"gate"` later tokens affect earlier ones, so it is not for causal models.
        layout: The buffer is `[N, groups * capacity, d]` if padded, or `[T, d]` if packed.
    """
    experts = checks.router(x, weight, bias)
    plan = options.plan(x, experts, capacity_factor, capacity, mask, group_size, priority, layout)
    if _use_kernels(x, weight, bias):
        return plan.routing(*_route_kernels(x, weight, bias, plan, None))
    return reference.follow_plan(reference.router_logits(x, weight, bias, mask), plan)


def route_logits(
    logits: Tensor,
    *,
    capacity_factor: float | None = 1.25,
    capacity: int | None = None,
    mask: Tensor | None = None,
    group_size: int | None = None,
    priority: Priority = "position",
    layout: Layout = "padded",
) -> Routing:
    """`route`, from `[..., N]` logits that the caller computed."""
    n = checks.logits(logits)
    plan = options.plan(logits, n, capacity_factor, capacity, mask, group_size, priority, layout)
    if _use_kernels(logits):
        return plan.routing(*_route_kernels(logits, None, None, plan, None))
    return reference.follow_plan(logits, plan)


def route_and_dispatch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    capacity_factor: float | None = 1.25,
    capacity: int | None = None,
    mask: Tensor | None = None,
    group_size: int | None = None,
    priority: Priority = "position",
    layout: Layout = "padded",
) -> tuple[Tensor, Routing]:
    """`route` and then `dispatch`, as `(buffer, routing)`. Backward writes x's gradient once."""
    return dispatch_with_jitter(
        x, weight, bias, 0.0, capacity_factor, capacity, mask, group_size, priority, layout
    )


def dispatch_with_jitter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    jitter: float,
    capacity_factor: float | None = None,
    capacity: int | None = None,
    mask: Tensor | None = None,
    group_size: int | None = None,
    priority: Priority = "position",
    layout: Layout = "padded",
) -> tuple[Tensor, Routing]:
    """`route_and_dispatch`, with the router's input times U(1 - jitter, 1 + jitter)."""
    experts = checks.router(x, weight, bias)
    plan = options.plan(x, experts, capacity_factor, capacity, mask, group_size, priority, layout)
    if _use_kernels(x, weight, bias):
        *tensors, buffer = _route_kernels(x, weight, bias, plan, options.compute_dtype(x), jitter)
        return buffer, plan.routing(*tensors)
    logits = reference.router_logits(reference.jittered(x, jitter), weight, bias, mask)
    routing = reference.follow_plan(logits, plan)
    return reference.dispatch(x, routing), routing


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """Copies each kept token to its slot in a new buffer, whose unused rows are zero.

    Under autocast the buffer has the autocast dtype.
    """
    checks.dispatch(x, routing)
    if _use_kernels(x):
        return autograd.apply(
            autograd.Dispatch, x, routing.token, routing.slot, options.compute_dtype(x)
        )
    return reference.dispatch(x, routing)


def combine(expert_out: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
    """Each token's row of `expert_out` times its gate, plus `residual`, in the tokens' shape.

    A token without a slot gets exactly zero, or exactly its residual. Unused rows are not read.
    """
    checks.combine(expert_out, routing, residual)
    if _use_kernels(expert_out, routing.gate, residual):
        return autograd.apply(
            autograd.Combine,
            expert_out,
            routing.gate,
            residual,
            routing.slot,
            routing.token,
            routing.shape,
        )
    return reference.combine(expert_out, routing, residual)


def grouped_linear(rows: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """Applies each expert's `[out, in]` matrix to its run of `[R, in]` rows.

    `weight` is `[N, out, in]`, and `offsets` says where each expert's rows end, as
    `Routing.offsets` does. Rows after the last offset are not read, and are unspecified in the
    result and in the rows' gradient. Follows autocast.
    """
    checks.rows("rows", rows, checks.FLOATS)
    checks.tensor("weight", weight, checks.FLOATS, device=rows.device)
    checks.tensor("offsets", offsets, checks.INDEX)
    dtype = options.compute_dtype(rows)
    if options.compute_dtype(weight) != dtype:
        raise TypeError(
            f"the experts' weight has dtype {weight.dtype} and their input {rows.dtype}; "
            "outside autocast the two must match"
        )
    # Inference leaves the cast to the op, which can then skip the weights of idle experts.
    if torch.is_grad_enabled() and weight.requires_grad:
        weight = weight.to(dtype)
    return autograd.apply(autograd.GroupedLinear, rows.to(dtype), weight, offsets)


def implementation(device: torch.device | str) -> Literal["kernels", "reference"]:
    """Which code runs for bf16, fp16 and fp32 tensors on this device."""
    return "kernels" if backend.runs_kernels(torch.device(device)) else "reference"


def _use_kernels(first: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> bool:
    return backend.runs_kernels(first.device) and not reference.has_float64(first, second, third)


def _route_kernels(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    plan: Plan,
    buffer_dtype: torch.dtype | None,
    jitter: float = 0.0,
) -> tuple[Tensor, ...]:
    capacity = checks.MAX_ROWS if plan.capacity is None else min(plan.capacity, checks.MAX_ROWS)
    by_gate, packed = plan.priority == "gate", plan.layout == "packed"
    # Drawn on the device, so that each replay of a CUDA graph gets new noise.
    seed = torch.randint(2**31 - 1, (), dtype=torch.int32, device=x.device) if jitter else None
    return autograd.apply(
        autograd.Route,
        x,
        weight,
        bias,
        plan.mask,
        capacity,
        plan.groups,
        by_gate,
        packed,
        seed,
        jitter,
        buffer_dtype,
    )
