"""Expected values in float64, from explicit queues. Shares no code with the package."""

import math
from fractions import Fraction
from types import SimpleNamespace

import torch

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def tolerance(*dtypes):
    return max(TOLERANCE[dtype] for dtype in dtypes)


def leaf(tensor):
    return None if tensor is None else tensor.detach().cpu().double().requires_grad_()


def assert_close(actual, expected, tolerance, name="", floor=0.0):
    """Norm-wise overall, and for each row, so that one wrong row cannot hide in a large tensor.

    `floor` is the size of the terms of a sum that may cancel.
    """
    assert actual.shape == expected.shape, f"{name}: {actual.shape} for {expected.shape}"
    if actual.dtype == torch.float16:
        floor += 2**-24 / tolerance  # the spacing of fp16's subnormal numbers
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite), f"{name}: other elements are finite"
    if actual.numel() == 0:
        return
    width = actual.shape[-1] if actual.ndim > 1 else 1
    error = (actual - expected).where(finite, 0).reshape(-1, width).norm(dim=1)
    size = expected.where(finite, 0).reshape(-1, width).norm(dim=1) + floor * width**0.5
    assert error.norm() <= tolerance * size.norm(), f"{name}: {error.norm() / size.norm():.2e}"
    allowed = 4 * tolerance * (size + size.square().mean().sqrt())
    assert (error <= allowed).all(), f"{name}: row {(error - allowed).argmax()}"


def real_tokens(mask, tokens):
    return torch.ones(tokens, dtype=torch.bool) if mask is None else mask.cpu().flatten() != 0


def logits(x, weight, bias=None, mask=None):
    x = x.reshape(-1, x.shape[-1])
    real = real_tokens(mask, len(x))
    values = x[real] @ weight.T + (0 if bias is None else bias)
    return x.new_zeros(len(x), len(weight)).index_put((real,), values)


def route(
    logits,
    seen=None,
    *,
    capacity_factor=1.25,
    capacity=None,
    mask=None,
    group_size=None,
    priority="position",
    layout="padded",
):
    """`seen` is a `Routing` whose fp32 logits and gates settle what rounding could turn."""
    logits = logits.reshape(-1, logits.shape[-1])
    tokens, experts = logits.shape
    real = real_tokens(mask, tokens)
    groups, size = (tokens // group_size, group_size) if group_size else (1, tokens)
    if capacity is None and capacity_factor is not None:
        capacity = max(1, math.floor(Fraction(str(capacity_factor)) * size / experts))

    choice = (logits if seen is None else seen.logits.cpu()).argmax(1)
    probs = logits[real].softmax(1)
    gate = logits.new_zeros(tokens).index_put((real,), probs[range(len(probs)), choice[real]])
    expert = choice.where(real, -1).tolist()
    urgency = (gate if seen is None else seen.gate).nan_to_num(nan=2).tolist()

    queues = {}
    for t in range(tokens):
        queues.setdefault((expert[t], t // size), []).append(t)
    token, counts, kept, offsets = [], [0] * experts, [0] * experts, []
    for e in range(experts):
        for group in range(groups):
            queue = queues.get((e, group), [])
            if priority == "gate":
                queue.sort(key=lambda t: -urgency[t])
            admitted = queue[:capacity]
            counts[e] += len(queue)
            kept[e] += len(admitted)
            token += admitted + [-1] * (capacity - len(admitted) if layout == "padded" else 0)
        offsets.append(len(token))
    token += [-1] * (tokens - len(token) if layout == "packed" else 0)
    slot = [-1] * tokens
    for row, t in enumerate(token):
        if t >= 0:
            slot[t] = row

    total = max(1, len(probs))
    share = torch.tensor(counts, dtype=torch.float64) / total
    return SimpleNamespace(
        expert=expert,
        slot=slot,
        token=token,
        counts=counts,
        kept=kept,
        offsets=offsets,
        capacity=capacity,
        buffer_shape=(experts, groups * capacity) if layout == "padded" else (tokens,),
        gate=gate,
        logits=logits.where(real[:, None], 0),
        prob_sum=probs.sum(0),
        aux_loss=experts * (share * probs.sum(0) / total).sum(),
        z_loss=(logits[real].logsumexp(1) ** 2).sum() / total,
    )


def _pairs(routing):
    slot = torch.tensor(routing.slot, dtype=torch.long)
    return (slot >= 0).nonzero().flatten(), slot[slot >= 0]


def dispatch(x, routing):
    x, (tokens, rows) = x.reshape(-1, x.shape[-1]), _pairs(routing)
    buffer = x.new_zeros(len(routing.token), x.shape[1]).index_put((rows,), x[tokens])
    return buffer.view(*routing.buffer_shape, x.shape[1])


def combine(expert_out, routing, residual=None):
    out, (tokens, rows) = expert_out.reshape(-1, expert_out.shape[-1]), _pairs(routing)
    y = out.new_zeros(len(routing.slot), out.shape[1])
    y = y.index_put((tokens,), routing.gate[tokens, None] * out[rows])
    return y if residual is None else y + residual.reshape(y.shape)


def layer(x, router, w_in, w_out, activation="relu", bias=None, seen=None, **options):
    """Each kept token through its own expert, one at a time."""
    routing = route(logits(x, router, bias, options.get("mask")), seen, layout="packed", **options)
    rows = []
    for t, row in enumerate(x.reshape(-1, x.shape[-1])):
        if routing.slot[t] < 0:
            rows.append(torch.zeros_like(row))
            continue
        hidden = w_in[routing.expert[t]] @ row
        if activation == "relu":
            hidden = hidden.clamp(min=0)
        elif activation == "gelu":
            hidden = hidden * (1 + torch.erf(hidden / math.sqrt(2))) / 2
        else:
            first, second = hidden.chunk(2)
            hidden = first * first.sigmoid() * second
        rows.append(routing.gate[t] * (w_out[routing.expert[t]] @ hidden))
    return torch.stack(rows).view(x.shape), routing
