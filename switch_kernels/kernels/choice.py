"""The kernels that compute logits and choose each token's expert."""

import triton
import triton.language as tl

from switch_kernels.kernels.launch import kernel
from switch_kernels.kernels.slots import expert_row
from switch_kernels.kernels.tiles import (
    load_tile,
    rows_times_weight,
    softmax,
    store_tile,
    tile_indices,
)


@triton.jit
def _is_real(mask: tl.tensor, token: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    real = token < tokens
    if mask is not None:
        real = tl.load(mask + token, mask=real, other=0) != 0
    return real


@triton.jit
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    jitter: tl.tensor,
    token: tl.tensor,
    real: tl.tensor,
    experts: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """`x @ weight.T + bias`, zero for padding. With a seed, x is jittered."""
    logits = rows_times_weight(
        x, token, real, weight, experts, WIDTH, EXPERTS, STRIDES, DEPTH, False, seed, jitter
    )
    if bias is not None:
        logits += tl.load(bias + experts, mask=experts < EXPERTS, other=0.0).to(tl.float32)[None, :]
    return tl.where(real[:, None], logits, 0.0)


@kernel
def logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    logits: tl.tensor,
    tokens: tl.int32,
    jitter: tl.float32,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`logits [T, N] = x [T, d] @ weight.T + bias`, for more experts than one tile holds.

    A program owns `ROWS` tokens and `COLUMNS` experts. `bias`, `mask` and `seed` may be None.
    """
    token, experts = tile_indices(EXPERTS, ROWS, COLUMNS)
    real = _is_real(mask, token, tokens)
    values = _logits(
        x, weight, bias, seed, jitter, token, real, experts, WIDTH, EXPERTS, STRIDES, DEPTH
    )
    store_tile(logits, token, token < tokens, experts, EXPERTS, values)


@triton.jit
def _argmax(
    logits: tl.tensor, top: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """As `torch.argmax`: the first NaN, or else the first largest logit. Always in range."""
    block: tl.constexpr = experts.shape[0]
    order = tl.where(logits == top[:, None], experts[None, :], block)
    order = tl.where(logits == logits, order, experts[None, :] - block)
    return tl.min(tl.where(experts[None, :] < EXPERTS, order, block), 1) & (block - 1)


@kernel
def choose_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    logits: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    tokens: tl.int32,
    groups: tl.int32,
    jitter: tl.float32,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`logits [T, N]`, `expert [T] = argmax(logits)` and `gate [T] = max(softmax(logits))`.

    A program owns a tile of tokens with all their logits, and takes `ROWS` of them at a time. It
    writes the tile's column of `tallies` and `sums`, which `slots.py` describes. Without a weight,
    x holds the logits. `bias`, `mask`, `seed`, `logits` and `tallies` may be None.
    """
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    experts = tl.arange(0, COLUMNS)
    count = tl.zeros((COLUMNS,), tl.int32)
    prob_sum = tl.zeros((COLUMNS,), tl.float32)
    z_sum = tl.zeros((ROWS,), tl.float32)
    for start in tl.range(0, TILE, ROWS, num_stages=3 if TILE > ROWS else 1):
        token = tile * TILE + start + tl.arange(0, ROWS)
        real = _is_real(mask, token, tokens)
        if weight is None:
            values = load_tile(x, token, real, experts, EXPERTS, STRIDES[0]).to(tl.float32)
        else:
            values = _logits(
                x, weight, bias, seed, jitter, token, real, experts, WIDTH, EXPERTS, STRIDES, DEPTH
            )
        if logits is not None:
            store_tile(logits, token, token < tokens, experts, EXPERTS, values)
        probs, top, top_prob, logsumexp = softmax(values, EXPERTS)
        chosen = tl.where(real, _argmax(values, top, experts, EXPERTS), -1)
        tl.store(expert + token, chosen, mask=token < tokens)
        tl.store(gate + token, tl.where(real, top_prob, 0.0), mask=token < tokens)
        count += tl.sum((chosen[:, None] == experts[None, :]).to(tl.int32), 0)
        prob_sum += tl.sum(tl.where(real[:, None], probs, 0.0), 0)
        z_sum += tl.where(real, logsumexp * logsumexp, 0.0)

    if tallies is not None:
        tl.store(expert_row(tallies, experts, tiles, groups) + tile, count, mask=experts < EXPERTS)
    tl.store(sums + experts.to(tl.int64) * tiles + tile, prob_sum, mask=experts < EXPERTS)
    tl.store(sums + tiles.to(tl.int64) * EXPERTS + tile, tl.sum(z_sum))
