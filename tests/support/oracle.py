"""Expected values in float64. Shares no code with the package."""

import math

import torch
from torch.nn import functional as F

from tests.support import queues

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1e-2}
SCORE_ERROR = 1e-5  # relative, of a score that is computed in fp32
TINY = 2e-38  # fp32 may flush a smaller score to zero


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


def _log_scores(logits, score):
    """NaN throughout for a token whose largest logit is not finite."""
    values = logits.log_softmax(1) if score == "softmax" else F.logsigmoid(logits)
    return values + torch.where(logits.detach().amax(1, keepdim=True).isfinite(), 0, math.nan)


def _choose(logits, top_k, score, choice_bias, seen):
    """Each real token's experts. `seen` ones are checked, and kept where rounding decides."""
    key = logits
    if choice_bias is not None:
        scores, bias = _log_scores(logits, score).exp(), choice_bias.detach().cpu().double()
        key = (scores + bias).where(logits != -math.inf, -math.inf)
    best, choice = (t[:, :top_k] for t in key.sort(dim=1, descending=True, stable=True))
    if seen is None or (choice_bias is None and top_k == 1):
        return choice
    assert ((seen >= 0) & (seen < logits.shape[1])).all(), "an expert is out of range"
    assert (seen.sort(1).values.diff(dim=1) > 0).all(), "a token took an expert twice"
    for t in ((seen != choice).any(1) & logits.amax(1).isfinite()).nonzero().flatten().tolist():
        wrong = f"real token {t} chose {seen[t].tolist()} and not {choice[t].tolist()}"
        assert choice_bias is not None, wrong
        slack = SCORE_ERROR * scores[t].max() + 2**-22 * bias.abs().max() + TINY
        assert torch.isclose(key[t, seen[t]], best[t], rtol=0, atol=slack.item()).all(), wrong
        for at, e in enumerate(seen[t].tolist()):  # rounding cannot part equal inputs
            equal = (logits[t, :e] == logits[t, e]) & (bias[:e] == bias[e])
            assert set(equal.nonzero().flatten().tolist()) <= set(seen[t, :at].tolist()), wrong
    return seen


def route(
    logits, seen=None, *, top_k=1, score="softmax", normalize=False, choice_bias=None, **options
):
    """`seen` is a `Routing` whose fp32 logits and gates settle what rounding could turn."""
    logits = logits.reshape(-1, logits.shape[-1])
    tokens, experts = logits.shape
    real = real_tokens(options.pop("mask", None), tokens)
    rounded = (logits if seen is None else seen.logits).detach().cpu().double()[real]
    seen_choice = None if seen is None else seen.expert.cpu().long().view(tokens, top_k)[real]
    choice = _choose(rounded, top_k, score, choice_bias, seen_choice)

    def of_all_tokens(values, padding):
        return values.new_full((tokens, top_k), padding).index_put((real,), values)

    log_scores = _log_scores(logits[real], score)
    log_gate = log_scores.gather(1, choice)
    if normalize:
        log_gate = log_gate.log_softmax(1) if top_k > 1 else log_gate - log_gate.detach()
    gate = of_all_tokens(log_gate.exp(), 0)

    urgency = of_all_tokens(_log_scores(rounded, score).gather(1, choice).exp(), 0)
    if seen is not None and normalize:  # the fp32 scores that set the order are not on show
        options["near_ties"] = queues.NearTies(seen.slot, seen.logits, SCORE_ERROR, TINY)
    elif seen is not None:
        urgency = seen.gate
    routing = queues.assign(of_all_tokens(choice, -1), gate, urgency, experts, **options)

    total = max(1, len(choice))
    share = torch.tensor(routing.counts, dtype=torch.float64) / (total * top_k)
    routing.logits = logits.where(real[:, None], 0)
    routing.prob_sum = log_scores.softmax(1).sum(0)
    routing.aux_loss = experts * (share * routing.prob_sum / total).sum()
    routing.z_loss = (logits[real].logsumexp(1) ** 2).sum() / total
    return routing


def route_choices(expert, gate, experts, *, mask=None, **options):
    expert, gate = (t.cpu().reshape(-1, t.shape[-1]) for t in (expert, gate))
    valid = (expert >= 0) & (expert < experts) & real_tokens(mask, len(expert))[:, None]
    gate = gate.where(valid, 0)
    routing = queues.assign(expert.where(valid, -1), gate, gate.float(), experts, **options)
    routing.logits = routing.prob_sum = routing.aux_loss = routing.z_loss = None
    return routing


def _kept(routing):
    """The flat index, token and row of each kept choice."""
    slot = torch.tensor(routing.slot, dtype=torch.long)
    choices = (slot >= 0).nonzero().flatten()
    return choices, choices // routing.top_k, slot[choices]


def dispatch(x, routing):
    x, (_, tokens, rows) = x.reshape(-1, x.shape[-1]), _kept(routing)
    buffer = x.new_zeros(len(routing.token), x.shape[1]).index_put((rows,), x[tokens])
    return buffer.view(*routing.buffer_shape, x.shape[1])


def combine(expert_out, routing, residual=None):
    out, (choices, tokens, rows) = expert_out.reshape(-1, expert_out.shape[-1]), _kept(routing)
    y = out.new_zeros(len(routing.gate), out.shape[1])
    y = y.index_add(0, tokens, routing.gate.flatten()[choices, None] * out[rows])
    return y if residual is None else y + residual.reshape(y.shape)


def grouped_linear(rows, weight, sizes, bias=None):
    """`sizes` counts each expert's rows. The rows left over give zeros."""
    *parts, unused = rows.split([*sizes, len(rows) - sum(sizes)])
    biases = [0] * len(sizes) if bias is None else bias.unbind()
    products = [r @ w.T + b for r, w, b in zip(parts, weight.unbind(), biases, strict=True)]
    return torch.cat([*products, rows.new_zeros(len(unused), weight.shape[1])])


def activate(h, activation):
    if activation == "relu":
        return h.relu()
    if activation == "gelu":
        return h * (1 + torch.erf(h / math.sqrt(2))) / 2
    if activation == "gelu_tanh":
        return h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3))) / 2
    assert activation == "swiglu"
    first, second = h.chunk(2, -1)
    return first * first.sigmoid() * second


def expert_ffn(
    x, routing, w_in, w_out, *, b_in=None, b_out=None, activation="relu", residual=None, kept=None
):
    """`kept` is dropout's factor for each choice and hidden unit, `[T, k, f]`."""
    hidden = activate(grouped_linear(dispatch(x, routing), w_in, routing.kept, b_in), activation)
    if kept is not None:
        choices, _, rows = _kept(routing)
        hidden = hidden * torch.zeros_like(hidden).index_put((rows,), kept.flatten(0, 1)[choices])
    y = combine(grouped_linear(hidden, w_out, routing.kept, b_out), routing, residual)
    return y.view(*x.shape[:-1], y.shape[1])
