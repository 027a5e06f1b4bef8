"""The kernels that turn choices into slots, in time linear in T and without atomics.

Each group's tokens are cut into tiles, in the order in which they queue. Two scratch tables pass
results from launch to launch:

- `tallies`, int32 `[N, 2 * tiles + groups]`. An expert's row holds how many of each tile's tokens
  chose it, then the running total of those counts, then how many it kept in earlier groups.
- `sums`, fp32 `[N + 1, sum_tiles]`. Each expert's probability summed over each tile of
  `choose_kernel`, and in the last row the z-loss's sum.
"""

import triton
import triton.language as tl

from switch_kernels.kernels.launch import kernel

FILL_ROWS = tl.constexpr(1024)


@triton.jit
def expert_row(
    tallies: tl.tensor, expert: tl.tensor, tiles: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """Where an expert's row of `tallies` starts."""
    return tallies + expert.to(tl.int64) * (2 * tiles.to(tl.int64) + groups)


@triton.jit
def _queued(
    row: tl.tensor, first: tl.tensor, end: tl.tensor, tiles: tl.tensor, ok: tl.tensor
) -> tl.tensor:
    """How many tokens chose the row's expert from tile `first` up to, but not in, tile `end`."""
    before = row + tiles - 1
    up_to_end = tl.load(before + end, mask=ok & (end > 0), other=0)
    return up_to_end - tl.load(before + first, mask=ok & (first > 0), other=0)


@triton.jit
def _tile_tokens(
    expert: tl.tensor,
    order: tl.tensor,
    tile: tl.tensor,
    group_size: tl.tensor,
    group_tiles: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's tokens, which lanes hold one, and their experts."""
    first = tile // group_tiles * group_size
    place = tile % group_tiles * TILE + tl.arange(0, TILE)
    inside = place < group_size
    if order is not None:
        place = tl.load(order + first + place, mask=inside, other=0).to(tl.int32)
    return first + place, inside, tl.load(expert + first + place, mask=inside, other=-1)


@kernel
def count_kernel(
    expert: tl.tensor,
    order: tl.tensor,
    tallies: tl.tensor,
    groups: tl.int32,
    group_size: tl.int32,
    group_tiles: tl.int32,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Counts each tile's choices, where the tiles are not those of `choose_kernel`.

    A program owns a tile. `order [G, group_size]` is each group's queue, or None for token order.
    """
    tile = tl.program_id(0)
    _, _, chosen = _tile_tokens(expert, order, tile, group_size, group_tiles, TILE)
    for start in range(0, EXPERTS, COLUMNS):
        experts = start + tl.arange(0, COLUMNS)
        count = tl.sum((experts[:, None] == chosen[None, :]).to(tl.int32), 1)
        row = expert_row(tallies, experts, groups * group_tiles, groups)
        tl.store(row + tile, count, mask=experts < EXPERTS)


@kernel
def scan_kernel(
    tallies: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    prob_sum: tl.tensor,
    groups: tl.int32,
    group_tiles: tl.int32,
    sum_tiles: tl.int32,
    capacity: tl.int32,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Completes `tallies`, and writes `counts`, `kept` and `prob_sum`, all `[N]`.

    A program owns `ROWS` experts, and walks their rows `DEPTH` entries at a time.
    """
    experts = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    ok = experts < EXPERTS
    tiles = groups * group_tiles
    row = expert_row(tallies, experts, tiles, groups)[:, None]
    sum_row = (sums + experts.to(tl.int64) * sum_tiles)[:, None]

    count = tl.zeros((ROWS,), tl.int32)
    probs = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, tiles, DEPTH):  # sum_tiles <= tiles
        tile = start + tl.arange(0, DEPTH)[None, :]
        inside = ok[:, None] & (tile < tiles)
        chosen = tl.load(row + tile, mask=inside, other=0)
        probs += tl.load(sum_row + tile, mask=ok[:, None] & (tile < sum_tiles), other=0.0)
        tl.store(row + tiles + tile, count[:, None] + tl.cumsum(chosen, 1), mask=inside)
        count += tl.sum(chosen, 1)

    admitted = tl.minimum(count, capacity)
    if groups > 1:
        tl.debug_barrier()  # other threads of this program wrote the running totals
        admitted = tl.zeros_like(count)
        for start in range(0, groups, DEPTH):
            group = start + tl.arange(0, DEPTH)[None, :]
            inside = ok[:, None] & (group < groups)
            queued = _queued(row, group * group_tiles, (group + 1) * group_tiles, tiles, inside)
            queued = tl.minimum(queued, capacity)
            earlier = admitted[:, None] + tl.cumsum(queued, 1) - queued
            tl.store(row + tiles + tiles + group, earlier, mask=inside)
            admitted += tl.sum(queued, 1)

    tl.store(counts + experts, count, mask=ok)
    tl.store(kept + experts, admitted, mask=ok)
    tl.store(prob_sum + experts, tl.sum(probs, 1), mask=ok)


@triton.jit
def load_per_expert(values: tl.tensor, EXPERTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """An `[N]` tensor, padded with zeros to `COLUMNS`."""
    experts = tl.arange(0, COLUMNS)
    return tl.load(values + experts, mask=experts < EXPERTS, other=0)


@triton.jit
def _assign_tile(
    expert: tl.tensor,
    order: tl.tensor,
    tallies: tl.tensor,
    kept: tl.tensor,
    slot: tl.tensor,
    token: tl.tensor,
    tile: tl.tensor,
    groups: tl.tensor,
    group_size: tl.tensor,
    group_tiles: tl.tensor,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    PACKED: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `slot` for a tile's tokens, and `token` for the rows that they take."""
    tokens, inside, chosen = _tile_tokens(expert, order, tile, group_size, group_tiles, TILE)
    real, group, tiles = chosen >= 0, tile // group_tiles, groups * group_tiles
    row = expert_row(tallies, chosen, tiles, groups)
    # Comparing every pair of tokens takes fewer registers than a one-hot running sum.
    lane = tl.arange(0, TILE)
    ahead = (chosen[:, None] == chosen[None, :]) & (lane[None, :] < lane[:, None])
    rank = tl.sum(ahead.to(tl.int32), 1) + _queued(row, group * group_tiles, tile, tiles, real)
    if PACKED:
        sizes = load_per_expert(kept, EXPERTS, COLUMNS)
        first = tl.gather(tl.cumsum(sizes, 0) - sizes, tl.maximum(chosen, 0), 0)
        first += tl.load(row + tiles + tiles + group, mask=real & (group > 0), other=0)
    else:
        first = (chosen * groups + group) * capacity
    has_slot = real & (rank < capacity)
    tl.store(slot + tokens, tl.where(has_slot, first + rank, -1), mask=inside)
    tl.store(token + first + rank, tokens, mask=has_slot)


@triton.jit
def _mark_unused(
    tallies: tl.tensor,
    kept: tl.tensor,
    token: tl.tensor,
    block: tl.tensor,
    groups: tl.tensor,
    group_tiles: tl.tensor,
    capacity: tl.tensor,
    buffer_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PACKED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes -1 to `token` for the rows that no token takes, in one block of the buffer."""
    rows = block * FILL_ROWS + tl.arange(0, FILL_ROWS)
    inside = rows < buffer_rows
    if PACKED:
        unused = rows >= tl.sum(load_per_expert(kept, EXPERTS, COLUMNS))
    else:
        queue, tiles = rows // capacity, groups * group_tiles
        row = expert_row(tallies, queue // groups, tiles, groups)
        first = queue % groups * group_tiles
        unused = rows % capacity >= _queued(row, first, first + group_tiles, tiles, inside)
    tl.store(token + rows, -1, mask=inside & unused)


@triton.jit
def _write_totals(
    sums: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    prob_sum: tl.tensor,
    offsets: tl.tensor,
    aux_loss: tl.tensor,
    z_loss: tl.tensor,
    sum_tiles: tl.tensor,
    buffer_rows: tl.tensor,
    EXPERTS: tl.constexpr,
    PACKED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `offsets` and both losses."""
    experts = tl.arange(0, COLUMNS)
    if PACKED:
        ends = tl.cumsum(load_per_expert(kept, EXPERTS, COLUMNS), 0)
    else:
        ends = (experts + 1) * (buffer_rows // EXPERTS)
    count = load_per_expert(counts, EXPERTS, COLUMNS)
    probs = load_per_expert(prob_sum, EXPERTS, COLUMNS)
    z_sums = tl.zeros((FILL_ROWS,), tl.float32)
    for start in range(0, sum_tiles, FILL_ROWS):
        tile = start + tl.arange(0, FILL_ROWS)
        z_row = sums + sum_tiles.to(tl.int64) * EXPERTS
        z_sums += tl.load(z_row + tile, mask=tile < sum_tiles, other=0.0)
    real = tl.maximum(tl.sum(count), 1).to(tl.float32)
    tl.store(offsets + experts, ends, mask=experts < EXPERTS)
    tl.store(aux_loss, EXPERTS * tl.sum(count.to(tl.float32) * probs) / real / real)
    tl.store(z_loss, tl.sum(z_sums) / real)


@kernel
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
    groups: tl.int32,
    group_size: tl.int32,
    group_tiles: tl.int32,
    sum_tiles: tl.int32,
    capacity: tl.int32,
    buffer_rows: tl.int32,
    EXPERTS: tl.constexpr,
    PACKED: tl.constexpr,
    TILE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALONE: tl.constexpr,
) -> None:
    """`slot [T]`, `token [buffer_rows]`, `offsets [N]` and the losses.

    Program 0 owns the totals, the next ones a tile each, and the rest a block of buffer rows each.
    No two write the same element. A program that runs `ALONE` does one of each.
    """
    tile, tiles = tl.program_id(0) - 1, groups * group_tiles
    block = tile - tiles
    if ALONE:
        tile, block = tl.program_id(0), tl.program_id(0)
    # fmt: off
    if ALONE or tile < 0:
        _write_totals(sums, counts, kept, prob_sum, offsets, aux_loss, z_loss, sum_tiles,
                      buffer_rows, EXPERTS, PACKED, COLUMNS)
    if tile >= 0 and tile < tiles:
        _assign_tile(expert, order, tallies, kept, slot, token, tile, groups, group_size,
                     group_tiles, capacity, EXPERTS, PACKED, TILE, COLUMNS)
    if block >= 0:
        _mark_unused(tallies, kept, token, block, groups, group_tiles, capacity, buffer_rows,
                     EXPERTS, PACKED, COLUMNS)
    # fmt: on
