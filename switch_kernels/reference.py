"""The public functions in plain PyTorch, for any device, with autograd's own gradients."""

import torch
from torch import Tensor

from switch_kernels import checks, options
from switch_kernels.options import Plan, expert_capacity
from switch_kernels.routing import Layout, Priority, Routing

__all__ = ["combine", "dispatch", "expert_capacity", "route", "route_and_dispatch", "route_logits"]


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
    """The twin of `switch_kernels.route`."""
    experts = checks.router(x, weight, bias)
    plan = options.plan(x, experts, capacity_factor, capacity, mask, group_size, priority, layout)
    return follow_plan(router_logits(x, weight, bias, mask), plan)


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
    """The twin of `switch_kernels.route_logits`."""
    n = checks.logits(logits)
    plan = options.plan(logits, n, capacity_factor, capacity, mask, group_size, priority, layout)
    return follow_plan(logits, plan)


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
    """The twin of `switch_kernels.route_and_dispatch`."""
    routing = route(
        x,
        weight,
        bias,
        capacity_factor=capacity_factor,
        capacity=capacity,
        mask=mask,
        group_size=group_size,
        priority=priority,
        layout=layout,
    )
    return dispatch(x, routing), routing


def dispatch(x: Tensor, routing: Routing) -> Tensor:
    """The twin of `switch_kernels.dispatch`."""
    checks.dispatch(x, routing)
    return _take_rows(x, routing.token).to(options.compute_dtype(x))


def combine(expert_out: Tensor, routing: Routing, residual: Tensor | None = None) -> Tensor:
    """The twin of `switch_kernels.combine`."""
    checks.combine(expert_out, routing, residual)
    slot = routing.slot.view(routing.shape)
    gate = torch.where(slot >= 0, routing.gate.view(routing.shape), 0)
    y = gate.unsqueeze(-1) * _take_rows(expert_out, slot)
    if residual is None:
        return y.to(expert_out.dtype)
    return (y + residual).to(torch.promote_types(expert_out.dtype, residual.dtype))


def jittered(x: Tensor, jitter: float) -> Tensor:
    """x times U(1 - jitter, 1 + jitter), in fp32 or wider. The kernels draw other values."""
    if not jitter:
        return x
    noise = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return x * noise.uniform_(1 - jitter, 1 + jitter)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` in fp32, or in float64 if an input is."""
    if mask is not None:
        x = torch.where(mask.unsqueeze(-1) != 0, x, 0)  # keeps NaN out of the weight's gradient
    # Neither autocast nor the TF32 flags can narrow a float64 product. MPS has no float64.
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        logits = x.to(wide) @ weight.to(wide).T
    if bias is not None:
        logits = logits + bias
    return logits if has_float64(x, weight, bias) else logits.float()


def has_float64(first: Tensor, second: Tensor | None = None, third: Tensor | None = None) -> bool:
    """Whether any of the tensors is float64, which only the reference computes in."""
    return (
        first.dtype is torch.float64
        or (second is not None and second.dtype is torch.float64)
        or (third is not None and third.dtype is torch.float64)
    )


def follow_plan(logits: Tensor, plan: Plan) -> Routing:
    """Routes `[..., N]` logits whose options have been checked."""
    experts = logits.shape[-1]
    logits = logits.reshape(-1, experts).to(torch.promote_types(logits.dtype, torch.float32))
    real = torch.ones_like(logits[:, 0], dtype=torch.bool)
    if plan.mask is not None:
        real = plan.mask.reshape(-1) != 0
    logits = torch.where(real[:, None], logits, 0)

    choice = logits.argmax(-1)
    probs = torch.where(real[:, None], logits.softmax(-1), 0)
    gate = probs.gather(1, choice[:, None]).squeeze(1)
    expert = torch.where(real, choice, -1)
    slot, token, counts, kept, offsets = _assign_slots(expert, gate.detach(), experts, plan)

    prob_sum = probs.sum(0)
    z_loss = torch.where(real, logits.logsumexp(-1), 0).square().sum() / counts.sum().clamp(min=1)
    per_token = (expert.int(), gate, slot, token, logits)
    return plan.routing(
        *per_token, counts, kept, offsets, prob_sum, aux_loss(counts, prob_sum), z_loss
    )


def aux_loss(counts: Tensor, prob_sum: Tensor) -> Tensor:
    """N times the sum, over experts, of the share of tokens times the mean probability."""
    real = counts.sum().clamp(min=1).to(prob_sum.dtype)
    return counts.shape[0] * ((counts / real) * (prob_sum / real)).sum()


def _assign_slots(expert: Tensor, gate: Tensor, experts: int, plan: Plan) -> list[Tensor]:
    """`slot`, `token`, `counts`, `kept` and `offsets`. Each (expert, group) has one queue."""
    tokens, groups, device = expert.shape[0], plan.groups, expert.device
    capacity = tokens if plan.capacity is None else plan.capacity
    position = torch.arange(tokens, device=device)
    group = position // max(1, tokens // max(1, groups))
    queues = experts * groups
    queue = torch.where(expert >= 0, expert * groups + group, queues)  # padding queues last

    order = gate.argsort(descending=True, stable=True) if plan.priority == "gate" else position
    order = order[queue[order].argsort(stable=True)]
    length = position.new_zeros(queues + 1).scatter_add(0, queue, torch.ones_like(queue))
    rank = position.scatter(0, order, position) - (length.cumsum(0) - length)[queue]

    admitted = length.clamp(max=min(capacity, tokens))
    size = admitted if plan.layout == "packed" else torch.full_like(length, capacity)
    has_slot = (expert >= 0) & (rank < min(capacity, tokens))
    slot = torch.where(has_slot, (size.cumsum(0) - size)[queue] + rank, -1)

    rows = tokens if plan.layout == "packed" else queues * capacity
    token = position.new_full((rows + 1,), -1)  # the extra row absorbs tokens without a slot
    token = token.scatter(0, torch.where(has_slot, slot, rows), position)[:rows]
    if plan.layout == "padded":
        token = token.view(experts, groups * capacity)
    counts, kept, sizes = (
        v[:queues].view(experts, groups).sum(1) for v in (length, admitted, size)
    )
    return [v.int() for v in (slot, token, counts, kept, sizes.cumsum(0))]


def _take_rows(source: Tensor, index: Tensor) -> Tensor:
    """Row `index` of the flattened source, or zeros where the index names no row."""
    source = source.reshape(-1, source.shape[-1])
    found = (index >= 0) & (index < source.shape[0])
    if source.shape[0] == 0:
        source = torch.nn.functional.pad(source, (0, 0, 0, 1))
    rows = source.index_select(0, torch.where(found, index, 0).reshape(-1))
    return torch.where(found.unsqueeze(-1), rows.view(*index.shape, source.shape[1]), 0)


def grouped_matmul(out: Tensor, rows: Tensor, weight: Tensor, offsets: Tensor) -> None:
    """`out = rows @ weight[i].T` over each expert's rows; zero after the last. Reads `offsets`."""
    out.zero_()
    for expert, span in _spans(offsets):
        torch.mm(rows[span], weight[expert].to(rows.dtype).T, out=out[span])


def grouped_outer(out: Tensor, left: Tensor, right: Tensor, offsets: Tensor) -> None:
    """`out[i] = left.T @ right` over each expert's rows. Reads `offsets`."""
    out.zero_()
    for expert, span in _spans(offsets):
        torch.mm(left[span].T, right[span], out=out[expert])


def _spans(offsets: Tensor) -> list[tuple[int, slice]]:
    ends = offsets.tolist()
    bounds = enumerate(zip([0, *ends], ends, strict=False))
    return [(expert, slice(start, end)) for expert, (start, end) in bounds if end > start]
