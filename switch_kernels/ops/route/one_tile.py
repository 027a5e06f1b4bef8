"""All of routing in one launch, for one group that fits one tile, as in a decode step."""

import triton
import triton.language as tl

from switch_kernels.ops.route.choose import choose_kernel
from switch_kernels.ops.route.slots import assign_kernel
from switch_kernels.ops.route.tallies import count_kernel


@triton.jit
def route_one_tile_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    choice_bias: tl.tensor,
    seed: tl.tensor,
    given_expert: tl.tensor,
    given_gate: tl.tensor,
    logits: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    prob_sum: tl.tensor,
    slot: tl.tensor,
    token: tl.tensor,
    offsets: tl.tensor,
    aux_loss: tl.tensor,
    z_loss: tl.tensor,
    loss: tl.tensor,
    tokens: tl.int32,
    capacity: tl.int32,
    buffer_rows: tl.int32,
    jitter: tl.float32,
    aux_loss_weight: tl.float32,
    z_loss_weight: tl.float32,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    PACKED: tl.constexpr,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOICE_BLOCK: tl.constexpr,
) -> None:
    """One program chooses, or counts the given choices, and then assigns the slots."""
    one, choices = tl.full((), 1, tl.int32), tokens * TOP_K
    # fmt: off
    if given_expert is None:
        choose_kernel(x, weight, bias, mask, choice_bias, seed, logits, expert, gate, None, tallies,
                      sums, tokens, one, jitter, x_stride, WIDTH, EXPERTS, WEIGHT_STRIDES, TOP_K,
                      SCORE, NORMALIZE, TILE, ROWS, DEPTH, EXPERT_BLOCK, CHOICE_BLOCK)
    else:
        count_kernel(given_expert, given_gate, mask, expert, gate, None, tallies, one, choices, one,
                     EXPERTS, TOP_K, TILE, STEPS, EXPERT_BLOCK)
    tl.debug_barrier()
    assign_kernel(expert, None, tallies, sums, counts, kept, prob_sum, slot, token, offsets,
                  aux_loss, z_loss, loss, one, choices, one, one, capacity, buffer_rows,
                  aux_loss_weight, z_loss_weight, EXPERTS, TOP_K, PACKED, TILE, STEPS, EXPERT_BLOCK,
                  SCAN_DEPTH=1, ALONE=True)
    # fmt: on
