"""The kernel that turns counted choices into slots, and finishes the losses."""

import triton
import triton.language as tl

from switch_kernels.ops.route.tallies import expert_row, queued_between, step_choices
from switch_kernels.ops.tiles import load_vector

FILL_ROWS = tl.constexpr(1024)


@triton.jit
def _row_sums(
    rows: tl.tensor,
    split: tl.tensor,
    length: tl.tensor,
    EXPERTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The sums of each expert's row of a table: of its entries before `split`, and of all."""
    ok = (tl.arange(0, rows.shape[0]) < EXPERTS)[:, None]
    before = tl.zeros(rows.shape, rows.dtype.element_ty)
    whole = tl.zeros((rows.shape[0], DEPTH), rows.dtype.element_ty)
    for start in range(0, length, DEPTH):
        tile = start + tl.arange(0, DEPTH)[None, :]
        entries = tl.load(rows[:, None] + tile, mask=ok & (tile < length), other=0)
        before += tl.sum(tl.where(tile < split, entries, 0), 1)
        whole += entries
    return before, tl.sum(whole, 1)


@triton.jit
def _write_losses(
    sums: tl.tensor,
    aux_loss: tl.tensor,
    z_loss: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    probs: tl.tensor,
    sum_tiles: tl.tensor,
    aux_loss_weight: tl.tensor,
    z_loss_weight: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    z_sums = tl.zeros((FILL_ROWS,), tl.float32)
    for start in range(0, sum_tiles, FILL_ROWS):
        tile = start + tl.arange(0, FILL_ROWS)
        z_row = sums + sum_tiles.to(tl.int64) * EXPERTS
        z_sums += tl.load(z_row + tile, mask=tile < sum_tiles, other=0.0)
    real = tl.maximum(tl.sum(count) // TOP_K, 1).to(tl.float32)
    aux = EXPERTS / TOP_K * tl.sum(count.to(tl.float32) * probs) / real / real
    z = tl.sum(z_sums) / real
    tl.store(aux_loss, aux)
    tl.store(z_loss, z)
    if loss is not None:
        tl.store(loss, aux_loss_weight * aux + tl.where(z_loss_weight == 0, 0.0, z_loss_weight * z))


@triton.jit
def assign_kernel(
    expert: tl.tensor,
    order: tl.tensor,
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
    groups: tl.int32,
    group_size: tl.int32,
    group_tiles: tl.int32,
    sum_tiles: tl.int32,
    capacity: tl.int32,
    buffer_rows: tl.int32,
    aux_loss_weight: tl.float32,
    z_loss_weight: tl.float32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    PACKED: tl.constexpr,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    SCAN_DEPTH: tl.constexpr,
    ALONE: tl.constexpr,
) -> None:
    """`slot [T, k]`, `token [buffer_rows]`, `offsets [N]` and the losses.

    Program 0 owns the totals, the next ones a step of a tile each, and the rest a block of buffer
    rows each. No two write the same element. A program that runs `ALONE` does it all, for one tile.

    With a `SCAN_DEPTH` there is one group of few tiles, and `scan_kernel` has not run: each program
    adds up the tallies for itself, that many tiles at a time.
    """
    part, tiles = tl.program_id(0) - 1, groups * group_tiles
    tile, block = tl.maximum(part, 0) // STEPS, part - tiles * STEPS
    first_step, steps = part % STEPS, 1
    if ALONE:
        first_step, steps, block = 0, tl.cdiv(group_size, TILE), tile
    experts = tl.arange(0, EXPERT_BLOCK)
    if SCAN_DEPTH:
        own_rows = expert_row(tallies, experts, tiles, groups)
        before, count = _row_sums(own_rows, tile, tiles, EXPERTS, SCAN_DEPTH)
        sizes = tl.minimum(count, capacity)
    else:
        sizes = load_vector(kept, EXPERTS, EXPERT_BLOCK)

    if part < 0:
        ends = tl.cumsum(sizes, 0) if PACKED else (experts + 1) * (buffer_rows // EXPERTS)
        tl.store(offsets + experts, ends, mask=experts < EXPERTS)
        if SCAN_DEPTH:
            tl.store(counts + experts, count, mask=experts < EXPERTS)
            tl.store(kept + experts, sizes, mask=experts < EXPERTS)
        if sums is not None:
            if SCAN_DEPTH:
                sum_rows = sums + experts * sum_tiles
                probs = _row_sums(sum_rows, 0, sum_tiles, EXPERTS, SCAN_DEPTH)[1]
                tl.store(prob_sum + experts, probs, mask=experts < EXPERTS)
            else:
                count = load_vector(counts, EXPERTS, EXPERT_BLOCK)
                probs = load_vector(prob_sum, EXPERTS, EXPERT_BLOCK)
            # fmt: off
            _write_losses(sums, aux_loss, z_loss, loss, count, probs, sum_tiles,
                          aux_loss_weight, z_loss_weight, EXPERTS, TOP_K)
            # fmt: on

    if ALONE or (part >= 0 and block < 0):
        group, lanes = tile // group_tiles, tl.arange(0, TILE)
        for offset in range(steps):
            step = first_step + offset
            choice, inside = step_choices(order, tile, step, group_size, group_tiles, TILE, STEPS)
            chosen = tl.load(expert + choice, mask=inside, other=-1)
            real, row = chosen >= 0, expert_row(tallies, chosen, tiles, groups)
            # Comparing every pair of choices takes fewer registers than a one-hot running sum.
            ahead = (chosen[:, None] == chosen[None, :]) & (lanes[:, None] < lanes[None, :])
            rank = tl.sum(ahead.to(tl.int32), 0)
            for earlier in range(step if STEPS > 1 else 0):
                at, ok = step_choices(order, tile, earlier, group_size, group_tiles, TILE, STEPS)
                others = tl.load(expert + at, mask=ok, other=-1)
                rank += tl.sum((others[:, None] == chosen[None, :]).to(tl.int32), 0)
            if SCAN_DEPTH:
                rank += tl.gather(before, tl.maximum(chosen, 0), 0)
            else:
                rank += queued_between(row, group * group_tiles, tile, tiles, real)
            if PACKED:
                first = tl.gather(tl.cumsum(sizes, 0) - sizes, tl.maximum(chosen, 0), 0)
                first += tl.load(row + tiles + tiles + group, mask=real & (group > 0), other=0)
            else:
                first = (chosen * groups + group) * capacity
            has_slot = real & (rank < capacity)
            tl.store(slot + choice, tl.where(has_slot, first + rank, -1), mask=inside)
            tl.store(token + first + rank, choice // TOP_K, mask=has_slot)

    if block >= 0:
        rows = block * FILL_ROWS + tl.arange(0, FILL_ROWS)
        in_buffer, queue = rows < buffer_rows, rows // capacity
        if PACKED:
            unused = rows >= tl.sum(sizes)
        elif SCAN_DEPTH:
            unused = rows % capacity >= tl.gather(sizes, tl.where(in_buffer, queue, 0), 0)
        else:
            own, start = expert_row(tallies, queue // groups, tiles, groups), queue % groups
            start *= group_tiles
            queued = queued_between(own, start, start + group_tiles, tiles, in_buffer)
            unused = rows % capacity >= queued
        tl.store(token + rows, -1, mask=in_buffer & unused)
