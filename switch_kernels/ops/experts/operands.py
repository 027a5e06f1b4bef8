"""How the experts' kernels read and write tiles, through pointers or through descriptors."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged, to_ragged_indices

from switch_kernels.ops.experts.schedule import Tile
from switch_kernels.ops.tiles import (
    accumulate,
    load_tile,
    load_weight,
    narrowed,
    store_tile,
    total,
)


@triton.jit
def tokens_of(token: tl.tensor, tile: Tile, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The token of each of the tile's rows, and which rows have one."""
    found = tl.load(token + tile.rows, mask=tile.ok, other=-1)
    return found, (found >= 0) & (found < tokens)


@triton.jit
def gates_of(
    gate: tl.tensor,
    slot: tl.tensor,
    rows: tl.tensor,
    token: tl.tensor,
    found: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    """The gate of the choice that has each row, as a column."""
    choice = token * TOP_K
    for later in tl.static_range(1, TOP_K):
        at = token * TOP_K + later
        choice = tl.where(tl.load(slot + at, mask=found, other=-1) == rows, at, choice)
    return tl.load(gate + choice, mask=found, other=0.0)[:, None]


@triton.jit
def load_rows(
    matrix: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The tile's rows of a buffer, from `column` on."""
    if isinstance(matrix, tl.tensor_descriptor):
        values = load_ragged(matrix, tile.first, tile.size, [tile.start, column])
    else:
        columns, ok = column + tl.arange(0, COLUMNS), tile.ok & (column < WIDTH)
        values = load_tile(matrix, tile.rows, ok, columns, WIDTH, stride)
    return values


@triton.jit
def store_rows(
    matrix: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    values: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> None:
    """Rounds the values into the tile's rows, at `column` of the `WIDTH` that start at `SHIFT`."""
    if isinstance(matrix, tl.tensor_descriptor):
        run, end, row = to_ragged_indices(tile.first, tile.size, tile.start)
        block = values.to(matrix.dtype).reshape(1, 1, values.shape[0], values.shape[1])
        matrix.store([run, end, row, SHIFT + column], block)
    else:
        columns, ok = column + tl.arange(0, values.shape[1]), tile.ok & (column < WIDTH)
        store_tile(matrix + SHIFT, tile.rows, ok, columns, WIDTH, values, STRIDE)


@triton.jit
def plus_bias(
    values: tl.tensor,
    bias: tl.tensor,
    tile: Tile,
    column: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> tl.tensor:
    """Adds the expert's row of the bias, if there is one."""
    if bias is not None:
        columns = column + tl.arange(0, values.shape[1])
        row = bias + tile.expert.to(tl.int64) * STRIDE + SHIFT
        values += tl.load(row + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    return values


@triton.jit
def pieces(values: tl.tensor, PIECE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile in runs of `PIECE` columns. An epilogue that takes them in turn does not spill."""
    if values.shape[1] <= PIECE:
        return (values,)
    else:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2)
        left, right = halves.permute(0, 2, 1).split()
        return pieces(left, PIECE) + pieces(right, PIECE)


@triton.jit
def _weight_tile(
    weight: tl.tensor,
    tile: Tile,
    start: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr,
) -> tl.tensor:
    if not isinstance(weight, tl.tensor_descriptor):
        weight += tile.expert.to(tl.int64) * STRIDES[0]
        inputs, lanes = start + tl.arange(0, DEPTH), tl.arange(0, HALVES * COLUMNS)
        outputs, shift = tile.column + lanes % COLUMNS, lanes // COLUMNS * OUTPUTS
        values = load_weight(
            weight, inputs, outputs, INPUTS, OUTPUTS, STRIDES[1], STRIDES[2], shift
        )
    elif STRIDES[2] == 1:
        values = weight.load([tile.expert, 0, tile.column, start])
        values = values.reshape(HALVES * COLUMNS, DEPTH).T
    else:  # the descriptor is that of the transposed weight
        values = weight.load([tile.expert, start, tile.column]).reshape(DEPTH, COLUMNS)
    return values


@triton.jit
def product(
    x: tl.tensor,
    token: tl.tensor,
    weight: tl.tensor,
    tile: Tile,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    HALVES: tl.constexpr = 1,
) -> tl.tensor:
    """The tile of `x @ weight[expert].T` in fp32. With `token`, the rows are gathered from x.

    A weight of two `HALVES`, each with `OUTPUTS` rows, gives both halves' tiles side by side. A
    wider weight is rounded to a 16-bit x's type.
    """
    if token is not None:
        sources, found = tokens_of(token, tile, tokens)
    high = tl.zeros((tile.rows.shape[0], HALVES * COLUMNS), tl.float32)
    low = high
    for start in range(0, INPUTS, DEPTH):
        if token is None:
            a = load_rows(x, tile, start, x_stride, INPUTS, DEPTH)
        else:
            a = load_tile(x, sources, found, start + tl.arange(0, DEPTH), INPUTS, x_stride)
        b = _weight_tile(weight, tile, start, INPUTS, OUTPUTS, STRIDES, COLUMNS, DEPTH, HALVES)
        high, low = accumulate(a, narrowed(b, a), high, low)
    return total(high, low)
