"""Shares the experts' tiles out among programs, from offsets that only the GPU has read."""

from typing import NamedTuple

import triton
import triton.language as tl

from switch_kernels.ops.tiles import load_vector

# Tiles run down this many rows of tiles before they move across, so that the programs which run
# at one time share both operands in L2.
_BAND = tl.constexpr(8)


class Schedule(NamedTuple):
    """For each expert, where its rows and its tiles end; and the tiles in all."""

    row_ends: tl.tensor
    tile_ends: tl.tensor
    tiles: tl.tensor


class Tile(NamedTuple):
    """Rows of one expert, which has `size` rows from `first` on, and the tile's first column."""

    expert: tl.tensor
    first: tl.tensor
    size: tl.tensor
    start: tl.tensor  # counted from `first`
    rows: tl.tensor
    ok: tl.tensor  # which of the rows are the expert's
    column: tl.tensor


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def load_offsets(
    offsets: tl.tensor, length: tl.tensor, EXPERTS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The offsets, kept within `length` rows. One below an earlier one counts as that."""
    ends = tl.minimum(tl.maximum(load_vector(offsets, EXPERTS, BLOCK), 0), length)
    return tl.associative_scan(ends, 0, larger)


@triton.jit
def row_sizes(ends: tl.tensor) -> tl.tensor:
    """Each expert's row count."""
    experts = tl.arange(0, ends.shape[0])
    return ends - tl.where(experts > 0, tl.gather(ends, tl.maximum(experts - 1, 0), 0), 0)


@triton.jit
def row_schedule(
    offsets: tl.tensor,
    length: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> Schedule:
    """For tiles of `ROWS` rows, with `ACROSS` of them side by side."""
    ends = load_offsets(offsets, length, EXPERTS, EXPERT_BLOCK)
    sizes = row_sizes(ends)
    tiles = (sizes // ROWS + (sizes % ROWS > 0)) * ACROSS
    return Schedule(ends, tl.cumsum(tiles, 0), tl.sum(tiles))


@triton.jit
def row_span(ends: tl.tensor, expert: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One expert's first row and row count."""
    experts = tl.arange(0, ends.shape[0])
    first = tl.max(tl.where(experts < expert, ends, 0))
    return first, tl.max(tl.where(experts <= expert, ends, 0)) - first


@triton.jit
def in_bands(index: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row and the column of the `index`-th of `down` x `ACROSS` tiles."""
    top, place = index // (_BAND * ACROSS) * _BAND, index % (_BAND * ACROSS)
    height = tl.minimum(down - top, _BAND)
    return top + place % height, place // height


@triton.jit
def turns(tiles: tl.tensor, PERSISTENT: tl.constexpr) -> tl.tensor:
    """How many tiles this program takes, if it takes any."""
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0)) if PERSISTENT else 1


@triton.jit
def tile_of_turn(
    schedule: Schedule,
    turn: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACROSS: tl.constexpr,
) -> Tile:
    """The tile that this program takes in this turn."""
    index = tl.program_id(0) + turn * tl.num_programs(0)
    earlier = schedule.tile_ends <= index
    expert = tl.sum(earlier.to(tl.int32))
    first = tl.max(tl.where(earlier, schedule.row_ends, 0))
    size = tl.min(tl.where(earlier, 2**31 - 1, schedule.row_ends)) - first
    index -= tl.max(tl.where(earlier, schedule.tile_ends, 0))
    row, column = in_bands(index, (size - 1) // ROWS + 1, ACROSS)
    start, lanes = row * ROWS, tl.arange(0, ROWS)
    ok = lanes < size - start
    return Tile(expert, first, size, start, first + start + lanes, ok, column * COLUMNS)
