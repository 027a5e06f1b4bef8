"""The kernels for the gradients of the logits and of x."""

import triton
import triton.language as tl

from switch_kernels.kernels.launch import kernel
from switch_kernels.kernels.noise import jittered
from switch_kernels.kernels.slots import load_per_expert
from switch_kernels.kernels.tiles import (
    accumulate,
    load_tile,
    narrowed,
    rows_times_weight,
    softmax,
    store_tile,
    tile_indices,
    total,
)


@triton.jit
def _gathered(
    grad_buffer: tl.tensor,
    slots: tl.tensor,
    buffer_rows: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    found = (slots >= 0) & (slots < buffer_rows)
    return load_tile(grad_buffer, slots, found, columns, WIDTH, STRIDE).to(tl.float32)


@kernel
def logits_grad_kernel(
    logits: tl.tensor,
    expert: tl.tensor,
    counts: tl.tensor,
    grad_gate: tl.tensor,
    grad_logits: tl.tensor,
    grad_prob_sum: tl.tensor,
    grad_aux_loss: tl.tensor,
    grad_z_loss: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    slot: tl.tensor,
    grad_buffer: tl.tensor,
    seed: tl.tensor,
    grad_x: tl.tensor,
    tokens: tl.int32,
    buffer_rows: tl.int32,
    parts: tl.int32,
    jitter: tl.float32,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The logits' whole gradient `out [T, N]`, and `grad_x [T, d]` unless that is None.

    With p the probabilities and R the real tokens, and zero for padding:

        v = grad_gate * onehot(expert) + grad_prob_sum + grad_aux_loss * N * counts / R^2
        out = p * (v - sum(p * v) + grad_z_loss * 2 * logsumexp / R) + grad_logits
        grad_x = (out @ weight) * noise + grad_buffer[slot]

    A program owns `ROWS` tokens and one of `parts` of the width. The seed and any incoming gradient
    may be None. `STRIDES` holds the buffer's row stride and then the weight's two strides.
    """
    part = tl.program_id(0) % parts
    token = tl.program_id(0) // parts * ROWS + tl.arange(0, ROWS)
    inside = token < tokens
    experts = tl.arange(0, DEPTH)
    chosen = tl.load(expert + token, mask=inside, other=-1)
    count = load_per_expert(counts, EXPERTS, DEPTH)
    real_tokens = tl.maximum(tl.sum(count), 1).to(tl.float32)
    values = load_tile(logits, token, inside, experts, EXPERTS, EXPERTS)
    probs, _, _, logsumexp = softmax(values, EXPERTS)

    grad_probs = tl.zeros_like(probs)
    if grad_aux_loss is not None:
        scale = tl.load(grad_aux_loss) * EXPERTS / real_tokens / real_tokens
        grad_probs += (scale * count.to(tl.float32))[None, :]
    if grad_prob_sum is not None:
        grad_probs += load_per_expert(grad_prob_sum, EXPERTS, DEPTH)[None, :]
    if grad_gate is not None:
        from_gate = tl.load(grad_gate + token, mask=inside, other=0.0)
        grad_probs += tl.where(experts[None, :] == chosen[:, None], from_gate[:, None], 0.0)
    grad = grad_probs - tl.sum(probs * grad_probs, 1)[:, None]
    if grad_z_loss is not None:
        grad += (tl.load(grad_z_loss) * 2 / real_tokens * logsumexp)[:, None]
    grad *= probs
    if grad_logits is not None:
        grad += load_tile(grad_logits, token, inside, experts, EXPERTS, EXPERTS)
    grad = tl.where(chosen[:, None] >= 0, grad, 0.0).to(out.dtype.element_ty)
    store_tile(out, token, inside & (part == 0), experts, EXPERTS, grad)

    if grad_x is not None:
        if grad_buffer is not None:
            slots = tl.load(slot + token, mask=inside, other=-1)
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
        for block in tl.range(part, (WIDTH + COLUMNS - 1) // COLUMNS, parts, num_stages=STAGES):
            columns = block * COLUMNS + tl.arange(0, COLUMNS)
            w = load_tile(
                weight, experts, experts < EXPERTS, columns, WIDTH, STRIDES[1], STRIDES[2]
            )
            high, low = accumulate(grad, narrowed(w, grad), zeros, zeros)
            result = total(high, low)
            if seed is not None:
                result = jittered(result, token, columns, seed, jitter)
            if grad_buffer is not None:
                result += _gathered(grad_buffer, slots, buffer_rows, columns, WIDTH, STRIDES[0])
            store_tile(grad_x, token, inside, columns, WIDTH, result)


@kernel
def input_grad_kernel(
    grad_logits: tl.tensor,
    weight: tl.tensor,
    slot: tl.tensor,
    grad_buffer: tl.tensor,
    seed: tl.tensor,
    grad_x: tl.tensor,
    tokens: tl.int32,
    buffer_rows: tl.int32,
    jitter: tl.float32,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BUFFER_STRIDE: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`grad_x [T, d] = (grad_logits @ weight) * noise + grad_buffer[slot]`, for many experts.

    A program owns `ROWS` tokens and `COLUMNS` of the width. `grad_buffer` and `seed` may be None.
    """
    token, columns = tile_indices(WIDTH, ROWS, COLUMNS)
    inside = token < tokens
    result = rows_times_weight(
        grad_logits, token, inside, weight, columns, EXPERTS, WIDTH, STRIDES, DEPTH, NARROW=True
    )
    if seed is not None:
        result = jittered(result, token, columns, seed, jitter)
    if grad_buffer is not None:
        slots = tl.load(slot + token, mask=inside, other=-1)
        result += _gathered(grad_buffer, slots, buffer_rows, columns, WIDTH, BUFFER_STRIDE)
    store_tile(grad_x, token, inside, columns, WIDTH, result)
