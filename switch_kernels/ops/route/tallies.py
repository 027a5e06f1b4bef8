"""The kernels that count choices, in time linear in T and without atomics.

Each group's choices are cut into tiles of `STEPS * TILE`, in the order in which they queue. Two
scratch tables pass results from launch to launch:

- `tallies`, int32 `[N, 2 * tiles + groups]`. An expert's row holds how many of each tile's choices
  named it, then the running total of those counts, then how many it kept in earlier groups.
- `sums`, fp32 `[N + 1, sum_tiles]`. Each expert's probability summed over each tile of
  `choose_kernel`, and in the last row the z-loss's sum. None if there are no logits.
"""

import triton
import triton.language as tl


@triton.jit
def is_real(mask: tl.tensor, token: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Which of the tokens that are `inside` are not padding."""
    if mask is not None:
        inside = tl.load(mask + token, mask=inside, other=0) != 0
    return inside


@triton.jit
def expert_row(
    tallies: tl.tensor, expert: tl.tensor, tiles: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """Where an expert's row of `tallies` starts."""
    return tallies + expert.to(tl.int64) * (2 * tiles.to(tl.int64) + groups)


@triton.jit
def queued_between(
    row: tl.tensor, first: tl.tensor, end: tl.tensor, tiles: tl.tensor, ok: tl.tensor
) -> tl.tensor:
    """How many choices named the row's expert from tile `first` up to, but not in, tile `end`."""
    before = row + tiles - 1
    up_to_end = tl.load(before + end, mask=ok & (end > 0), other=0)
    return up_to_end - tl.load(before + first, mask=ok & (first > 0), other=0)


@triton.jit
def step_choices(
    order: tl.tensor,
    tile: tl.tensor,
    step: tl.tensor,
    group_size: tl.tensor,
    group_tiles: tl.tensor,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The flattened choices in one step of a tile, and which lanes hold one."""
    first = tile // group_tiles * group_size
    start = tile % group_tiles * (STEPS * TILE)
    lanes = step * TILE + tl.arange(0, TILE)
    place, inside = start + lanes, lanes < group_size - start
    if order is not None:
        place = tl.load(order + first + place, mask=inside, other=0).to(tl.int32)
    return first + place, inside


@triton.jit
def count_kernel(
    given_expert: tl.tensor,
    given_gate: tl.tensor,
    mask: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    order: tl.tensor,
    tallies: tl.tensor,
    groups: tl.int32,
    group_size: tl.int32,
    group_tiles: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
) -> None:
    """Counts each tile's choices, where `choose_kernel` has not.

    A program owns a tile. `order [G, group_size]` is each group's queue, or None for token order.
    Choices that the caller has given are first copied to `expert` and `gate`, less those that are
    padding or out of range.
    """
    tile = tl.program_id(0)
    count = tl.zeros((EXPERT_BLOCK,), tl.int32)
    for step in tl.static_range(STEPS):
        choice, inside = step_choices(order, tile, step, group_size, group_tiles, TILE, STEPS)
        if given_expert is None:
            chosen = tl.load(expert + choice, mask=inside, other=-1)
        else:
            given = tl.load(given_expert + choice, mask=inside, other=-1)
            value = tl.load(given_gate + choice, mask=inside, other=0.0).to(tl.float32)
            real = is_real(mask, choice // TOP_K, inside) & (given >= 0) & (given < EXPERTS)
            chosen = tl.where(real, given, -1).to(tl.int32)
            tl.store(expert + choice, chosen, mask=inside)
            tl.store(gate + choice, tl.where(real, value, 0.0), mask=inside)
        count += tl.histogram(tl.maximum(chosen, 0), EXPERT_BLOCK, chosen >= 0)
    experts = tl.arange(0, EXPERT_BLOCK)
    row = expert_row(tallies, experts, groups * group_tiles, groups)
    tl.store(row + tile, count, mask=experts < EXPERTS)


@triton.jit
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

    count = tl.zeros((ROWS,), tl.int32)
    probs = tl.zeros((ROWS, DEPTH), tl.float32)
    for start in range(0, tiles, DEPTH):  # sum_tiles <= tiles
        tile = start + tl.arange(0, DEPTH)[None, :]
        inside = ok[:, None] & (tile < tiles)
        chosen = tl.load(row + tile, mask=inside, other=0)
        if sums is not None:
            sum_row = (sums + experts.to(tl.int64) * sum_tiles)[:, None]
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
            queued = queued_between(
                row, group * group_tiles, (group + 1) * group_tiles, tiles, inside
            )
            queued = tl.minimum(queued, capacity)
            earlier = admitted[:, None] + tl.cumsum(queued, 1) - queued
            tl.store(row + tiles + tiles + group, earlier, mask=inside)
            admitted += tl.sum(queued, 1)

    tl.store(counts + experts, count, mask=ok)
    tl.store(kept + experts, admitted, mask=ok)
    if sums is not None:
        tl.store(prob_sum + experts, tl.sum(probs, 1), mask=ok)
