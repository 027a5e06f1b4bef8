"""The grouped matmul of a buffer's rows, which can also combine them into the tokens' rows."""

import triton
import triton.language as tl

from switch_kernels.ops.experts.operands import pieces, plus_bias, product, store_rows, tokens_of
from switch_kernels.ops.experts.schedule import row_schedule, tile_of_turn, turns
from switch_kernels.ops.tiles import load_tile, store_tile

_FILL_ROWS = tl.constexpr(32)
_FILL_COLUMNS = tl.constexpr(128)


@triton.jit
def _fill(
    out: tl.tensor,
    residual: tl.tensor,
    slot: tl.tensor,
    used: tl.tensor,
    length: tl.tensor,
    residual_stride: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Gives zero, or the residual, to tokens without a slot, or else to rows from `used` on.

    The last programs go first, since they have the fewest tiles.
    """
    first = tl.num_programs(0) - 1 - tl.program_id(0)
    if slot is None:
        first += used // _FILL_ROWS
    for block in range(first, (length - 1) // _FILL_ROWS + 1, tl.num_programs(0)):
        rows = block * _FILL_ROWS + tl.arange(0, _FILL_ROWS)
        place = rows if slot is None else tl.load(slot + rows, mask=rows < length, other=0)
        idle = (rows < length) & ((place < 0) | (place >= used))
        if tl.max(idle.to(tl.int32)) > 0:
            for start in range(0, WIDTH, _FILL_COLUMNS):
                columns = start + tl.arange(0, _FILL_COLUMNS)
                if residual is None:
                    values = tl.zeros((_FILL_ROWS, _FILL_COLUMNS), tl.float32)
                else:
                    values = load_tile(residual, rows, idle, columns, WIDTH, residual_stride)
                store_tile(out, rows, idle, columns, WIDTH, values.to(tl.float32))


@triton.jit
def linear_kernel(
    x: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    gate: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    filled: tl.tensor,
    length: tl.int32,
    x_stride: tl.int64,
    residual_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """`out [length, OUTPUTS] = x @ weight[i].T + bias[i]` over the rows of each expert i.

    A tile is `ROWS` rows of one expert by `COLUMNS` outputs. With `token` and `slot`, for one
    choice per token, `out[token] = gate * that + residual`. `filled` is `out` again, if its other
    rows are to be written too. `bias`, `gate` and `residual` may be None.
    """
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    schedule = row_schedule(offsets, length, EXPERTS, EXPERT_BLOCK, ROWS, across)
    used = tl.max(schedule.row_ends)
    if tl.program_id(0) < schedule.tiles:
        for turn in tl.range(turns(schedule.tiles, PERSISTENT), flatten=PERSISTENT):
            tile = tile_of_turn(schedule, turn, ROWS, COLUMNS, across)
            if token is not None:
                targets, found = tokens_of(token, tile, length)
                if gate is not None:
                    gates = tl.load(gate + targets, mask=found, other=0.0)[:, None]
            # fmt: off
            whole = product(x, None, weight, tile, length, x_stride, INPUTS, OUTPUTS,
                            WEIGHT_STRIDES, COLUMNS, DEPTH)
            # fmt: on
            results = pieces(whole, PIECE)
            for piece in tl.static_range(COLUMNS // PIECE):
                column = tile.column + piece * PIECE
                values = plus_bias(results[piece], bias, tile, column, OUTPUTS, OUTPUTS)
                if token is None:
                    store_rows(out, tile, column, values, OUTPUTS, OUTPUTS)
                else:
                    columns, ok = column + tl.arange(0, PIECE), found & (column < OUTPUTS)
                    if gate is not None:
                        values *= gates
                    if residual is not None:
                        added = load_tile(residual, targets, ok, columns, OUTPUTS, residual_stride)
                        values += added.to(tl.float32)
                    store_tile(out, targets, ok, columns, OUTPUTS, values)
    if filled is not None:
        _fill(filled, residual, slot, used, length, residual_stride, OUTPUTS)
