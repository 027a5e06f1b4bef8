"""The kernels that compute logits and choose each token's experts."""

import triton
import triton.language as tl

from switch_kernels.ops.noise import jittered
from switch_kernels.ops.route.scores import largest, log_scores, softmax
from switch_kernels.ops.route.tallies import expert_row, is_real
from switch_kernels.ops.tiles import (
    accumulate,
    load_tile,
    load_vector,
    load_weight,
    store_tile,
    tile_indices,
    total,
    within,
)


@triton.jit
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    jitter: tl.tensor,
    x_stride: tl.tensor,
    token: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`x @ weight.T + bias`, zero for padding. With a seed, x is jittered."""
    high = tl.zeros((token.shape[0], experts.shape[0]), tl.float32)
    low = tl.zeros_like(high)
    for start in range(0, WIDTH, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        a = load_tile(x, token, real, inputs, WIDTH, x_stride)
        if seed is not None:
            a = jittered(a, token, inputs, seed, jitter)
        b = load_weight(weight, inputs, experts, WIDTH, EXPERTS, STRIDES[0], STRIDES[1])
        high, low = accumulate(a, b, high, low)
    logits = total(high, low)
    if bias is not None:
        logits += tl.load(bias + experts, mask=experts < EXPERTS, other=0.0).to(tl.float32)[None, :]
    return tl.where(real[:, None], logits, 0.0)


@triton.jit
def logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    logits: tl.tensor,
    tokens: tl.int32,
    jitter: tl.float32,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`logits [T, N] = x [T, d] @ weight.T + bias`, for more experts than one tile holds.

    A program owns `ROWS` tokens and `COLUMNS` experts. `bias`, `mask` and `seed` may be None.
    """
    token, experts = tile_indices(EXPERTS, ROWS, COLUMNS)
    real = is_real(mask, token, token < tokens)
    # fmt: off
    values = _logits(x, weight, bias, seed, jitter, x_stride, token, real, experts,
                     WIDTH, EXPERTS, WEIGHT_STRIDES, DEPTH)
    # fmt: on
    store_tile(logits, token, token < tokens, experts, EXPERTS, values)


@triton.jit
def _argmax(keys: tl.tensor, best: tl.tensor, free: tl.tensor) -> tl.tensor:
    """As `torch.argmax` over the free experts: the first NaN, or else the first largest key."""
    block: tl.constexpr = keys.shape[1]
    experts = tl.arange(0, block)[None, :]
    order = tl.where(keys == best[:, None], experts, block)
    order = tl.where(keys == keys, order, experts - block)
    return tl.min(tl.where(free, order, block), 1) & (block - 1)


@triton.jit
def _top_k(
    keys: tl.tensor,
    best: tl.tensor,
    logits: tl.tensor,
    valid: tl.tensor,
    TOP_K: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's experts by falling key, their logits, and which experts were taken.

    `best` is the largest key. `logits` is None if the keys are the logits.
    """
    experts, lanes = tl.arange(0, keys.shape[1])[None, :], tl.arange(0, CHOICE_BLOCK)[None, :]
    chosen = tl.zeros((keys.shape[0], CHOICE_BLOCK), tl.int32)
    chosen_logits = tl.zeros((keys.shape[0], CHOICE_BLOCK), tl.float32)
    free = tl.broadcast_to(valid, keys.shape)
    for choice in range(TOP_K):
        index = _argmax(keys, best, free)[:, None]
        logit = best if logits is None else tl.sum(tl.where(experts == index, logits, 0.0), 1)
        chosen = tl.where(lanes == choice, index, chosen)
        chosen_logits = tl.where(lanes == choice, logit[:, None], chosen_logits)
        free &= experts != index
        best = largest(keys, free)
    return chosen, chosen_logits, valid & ~free


@triton.jit
def choose_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    choice_bias: tl.tensor,
    seed: tl.tensor,
    logits: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    score: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int32,
    groups: tl.int32,
    jitter: tl.float32,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
) -> None:
    """`logits [T, N]`, and each token's k best experts with their gates, both `[T, k]`.

    A program owns `TILE` tokens with all their logits, and takes `ROWS` of them at a time. It
    writes the tile's column of `tallies` and `sums`, which `tallies.py` describes. Without a
    weight, x holds the logits. `score` gets the gates before normalising. Only x, `expert`, `gate`
    and `sums` must be given.
    """
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    experts, lanes = tl.arange(0, EXPERT_BLOCK), tl.arange(0, CHOICE_BLOCK)
    valid = within(experts, EXPERTS)[None, :]
    count = tl.zeros((EXPERT_BLOCK,), tl.int32)
    prob_sum = tl.zeros((EXPERT_BLOCK,), tl.float32)
    z_sum = tl.zeros((ROWS,), tl.float32)
    for start in tl.range(0, TILE, ROWS, num_stages=3 if TILE > ROWS else 1):
        token = tile * TILE + start + tl.arange(0, ROWS)
        inside = token < tokens
        real = is_real(mask, token, inside)
        if weight is None:
            values = load_tile(x, token, real, experts, EXPERTS, x_stride).to(tl.float32)
        else:
            # fmt: off
            values = _logits(x, weight, bias, seed, jitter, x_stride, token, real, experts,
                             WIDTH, EXPERTS, WEIGHT_STRIDES, DEPTH)
            # fmt: on
        if logits is not None:
            store_tile(logits, token, inside, experts, EXPERTS, values)
        probs, top, top_prob, logsumexp = softmax(values, valid)
        not_finite = (top - top)[:, None]  # NaN for a token that a loss scaler must see
        scores = probs
        if SCORE == "sigmoid":
            scores = tl.sigmoid(values)
            probs = softmax(log_scores(values, SCORE), valid)[0] + not_finite
        prob_sum += tl.sum(tl.where(real[:, None], probs, 0.0), 0)
        z_sum += tl.where(real, logsumexp * logsumexp, 0.0)

        if choice_bias is None:
            chosen, logit, taken = _top_k(values, top, None, valid, TOP_K, CHOICE_BLOCK)
        else:
            keys = scores + load_vector(choice_bias, EXPERTS, EXPERT_BLOCK).to(tl.float32)[None, :]
            keys = tl.where(values == -float("inf"), values, keys)  # a closed expert stays closed
            best = largest(keys, valid)
            chosen, logit, taken = _top_k(keys, best, values, valid, TOP_K, CHOICE_BLOCK)
        count += tl.sum((taken & real[:, None]).to(tl.int32), 0)

        if SCORE == "sigmoid":
            gates = tl.sigmoid(logit) + not_finite
        else:
            gates = tl.exp(logit - top[:, None]) * top_prob[:, None]
        if score is not None:
            store_tile(score, token, inside, lanes, TOP_K, gates)
        if NORMALIZE:
            gates, _, _, _ = softmax(log_scores(logit, SCORE), (lanes < TOP_K)[None, :])
            gates += not_finite
        store_tile(expert, token, inside, lanes, TOP_K, tl.where(real[:, None], chosen, -1))
        store_tile(gate, token, inside, lanes, TOP_K, tl.where(real[:, None], gates, 0.0))

    if tallies is not None:
        tl.store(expert_row(tallies, experts, tiles, groups) + tile, count, mask=experts < EXPERTS)
    tl.store(sums + experts.to(tl.int64) * tiles + tile, prob_sum, mask=experts < EXPERTS)
    tl.store(sums + tiles.to(tl.int64) * EXPERTS + tile, tl.sum(z_sum))
