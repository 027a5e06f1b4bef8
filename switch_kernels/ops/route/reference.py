"""Routing in plain PyTorch, for any device, with autograd's own gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from switch_kernels.ops.route.op import GivenChoices, LogitsInputs, Routed, RouteInputs, Slots
from switch_kernels.options import Options, queues
from switch_kernels.routing import per_choice


def jittered(x: Tensor, jitter: float) -> Tensor:
    """x times U(1 - jitter, 1 + jitter), in fp32 or wider. The kernels draw other values."""
    if not jitter:
        return x
    noise = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return x * noise.uniform_(1 - jitter, 1 + jitter)


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` in fp32, or in float64 if an input is."""
    # Neither autocast nor the TF32 flags can narrow a float64 product. MPS has no float64.
    wide = torch.float32 if x.device.type == "mps" else torch.float64
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        logits = x.to(wide) @ weight.to(wide).T
    if bias is not None:
        logits = logits + bias
    stays_wide = any(t is not None and t.dtype is torch.float64 for t in (x, weight, bias))
    return logits if stays_wide else logits.float()


def without_padding(x: Tensor, mask: Tensor | None) -> Tensor:
    """Zeros for padding, whose NaN would reach the gradient of the router's weight."""
    return x if mask is None else torch.where(mask.unsqueeze(-1) != 0, x, 0)


def route(inputs: RouteInputs, options: Options) -> Any:
    """The fields of `Routed`, for checked arguments."""
    x = jittered(without_padding(inputs.x, inputs.mask), options.jitter)
    logits = router_logits(x, inputs.weight, inputs.bias)
    # An empty product saves x itself, as the kernels do, so that changing x in place before the
    # backward pass is an error on every device.
    logits = logits + (inputs.x.detach()[..., :0] * logits[..., :0]).sum()
    return route_logits(LogitsInputs(logits, inputs.mask, inputs.choice_bias), options)


def route_logits(inputs: LogitsInputs, options: Options) -> Any:
    """The fields of `Routed`, from `[..., N]` logits."""
    experts, top_k = inputs.x.shape[-1], options.top_k
    logits = inputs.x.reshape(-1, experts).to(torch.promote_types(inputs.x.dtype, torch.float32))
    real = _real(inputs.mask, logits)
    logits = torch.where(real, logits, 0)
    logs = F.logsigmoid(logits) if options.score == "sigmoid" else logits
    top = logits.detach().amax(1, keepdim=True)
    not_finite = top - top  # NaN for a token that a loss scaler must see
    probs = _softmax(logs) + not_finite
    scores = logs.exp() if options.score == "sigmoid" else probs

    keys = logits.detach()
    if inputs.choice_bias is not None:  # a closed expert stays closed
        keys = torch.where(keys == -torch.inf, keys, (scores + inputs.choice_bias).detach())
    if top_k == 1:
        chosen = keys.argmax(1, keepdim=True)
    else:
        chosen = keys.argsort(dim=1, descending=True, stable=True)[:, :top_k]

    gate = urgency = scores.gather(1, chosen) + not_finite
    if options.normalize and top_k > 1:
        gate = _softmax(logs.gather(1, chosen)) + not_finite
    elif options.normalize:  # the divisor is a constant
        log_gate = logs.gather(1, chosen)
        if options.score == "softmax":
            own = torch.arange(experts, device=logs.device) == chosen
            log_gate = -torch.where(own, 0, logs - log_gate).logsumexp(1, keepdim=True)
        gate = (log_gate - log_gate.detach()).exp() + not_finite

    expert, gate = torch.where(real, chosen, -1), torch.where(real, gate, 0)
    slots = _assign_slots(expert, gate, urgency.detach(), experts, options)
    prob_sum = torch.where(real, probs, 0).sum(0)
    z_sum = torch.where(real, logits.logsumexp(1, keepdim=True), 0).square().sum()
    aux = aux_loss(slots.counts, prob_sum, top_k)
    return Routed(*slots, logits, prob_sum, aux, z_sum / real.sum().clamp(min=1))


def route_choices(inputs: GivenChoices, experts: int, options: Options) -> Slots:
    """Slots for `[..., k]` choices."""
    expert = inputs.given_expert.reshape(-1, options.top_k).long()
    gate = inputs.given_gate.reshape(-1, options.top_k)
    real = _real(inputs.mask, gate) & (expert >= 0) & (expert < experts)
    gate = torch.where(real, gate, 0).to(torch.promote_types(gate.dtype, torch.float32))
    return _assign_slots(torch.where(real, expert, -1), gate, gate.detach(), experts, options)


def aux_loss(counts: Tensor, prob_sum: Tensor, top_k: int = 1) -> Tensor:
    """N times the sum, over experts, of the share of the choices times the mean probability."""
    choices = counts.sum().clamp(min=1).to(prob_sum.dtype)
    return counts.shape[0] * top_k * ((counts / choices) * (prob_sum / choices)).sum()


def _real(mask: Tensor | None, rows: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(rows[:, :1], dtype=torch.bool)
    return mask.reshape(-1, 1) != 0


def _softmax(logs: Tensor) -> Tensor:
    """With the largest entry's power as a constant, so that its gradient does not cancel."""
    top, where = logs.max(1, keepdim=True)
    is_top = torch.arange(logs.shape[1], device=logs.device) == where
    powers = torch.where(is_top, (top - top).detach(), logs - top).exp()
    return powers / powers.sum(1, keepdim=True)


def _assign_slots(
    expert: Tensor, gate: Tensor, urgency: Tensor, experts: int, options: Options
) -> Slots:
    """Queues the `[T, k]` choices. Each (expert, group) has one queue."""
    shape, choices = per_choice(expert.shape[0], options.top_k), expert.numel()
    limit, groups, buffer_shape = queues(options, expert.shape[0], experts)
    capacity, lines = choices if limit is None else limit, experts * groups
    expert, position = expert.flatten(), torch.arange(choices, device=expert.device)
    group = position // (options.group_size * options.top_k) if options.group_size else 0
    queue = torch.where(expert >= 0, expert * groups + group, lines)  # padding queues last

    order = position
    if options.priority == "gate":
        order = urgency.flatten().argsort(descending=True, stable=True)
    order = order[queue[order].argsort(stable=True)]
    length = position.new_zeros(lines + 1).scatter_add(0, queue, torch.ones_like(queue))
    rank = position.scatter(0, order, position) - (length.cumsum(0) - length)[queue]

    admitted = length.clamp(max=min(capacity, 2**31))
    size = admitted if options.layout == "packed" else torch.full_like(length, capacity)
    has_slot = (expert >= 0) & (rank < admitted[queue])
    slot = torch.where(has_slot, (size.cumsum(0) - size)[queue] + rank, -1)

    rows = choices if options.layout == "packed" else lines * capacity
    token = position.new_full((rows + 1,), -1)  # the extra row absorbs choices without a slot
    token = token.scatter(0, torch.where(has_slot, slot, rows), position // options.top_k)[:rows]
    counts, kept, sizes = (v[:lines].view(experts, groups).sum(1) for v in (length, admitted, size))
    return Slots(
        expert=expert.int().view(shape),
        gate=gate.reshape(shape),
        slot=slot.int().view(shape),
        token=token.int().view(buffer_shape),
        counts=counts.int(),
        kept=kept.int(),
        offsets=sizes.cumsum(0).int(),
    )
