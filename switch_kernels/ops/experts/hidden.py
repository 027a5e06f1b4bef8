"""The matmuls that end in the hidden state: the first of the forward pass, and of the backward."""

import triton
import triton.language as tl

from switch_kernels.ops.experts.activations import activate
from switch_kernels.ops.experts.operands import (
    gates_of,
    load_rows,
    pieces,
    plus_bias,
    product,
    store_rows,
    tokens_of,
)
from switch_kernels.ops.experts.schedule import Tile, row_schedule, tile_of_turn, turns
from switch_kernels.ops.hints import prefetch
from switch_kernels.ops.noise import dropout_factors


@triton.jit
def hidden_kernel(
    x: tl.tensor,
    x_token: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    pre_activation: tl.tensor,
    hidden: tl.tensor,
    length: tl.int32,
    tokens: tl.int32,
    dropout: tl.float32,
    x_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """`hidden [length, f] = dropout(activation(x[x_token] @ weight[i].T + bias[i]))` for expert i.

    A tile is `ROWS` rows of one expert by `COLUMNS` hidden units. `bias`, `seed` and
    `pre_activation` may be None. Unused rows are not written.
    """
    gated: tl.constexpr = ACTIVATION == "swiglu"
    wide: tl.constexpr = 2 * OUTPUTS if gated else OUTPUTS
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    schedule = row_schedule(offsets, length, EXPERTS, EXPERT_BLOCK, ROWS, across)
    if tl.program_id(0) >= schedule.tiles:
        return
    for turn in tl.range(turns(schedule.tiles, PERSISTENT), flatten=PERSISTENT):
        tile = tile_of_turn(schedule, turn, ROWS, COLUMNS, across)
        # fmt: off
        whole = product(x, x_token, weight, tile, tokens, x_stride, INPUTS, OUTPUTS, WEIGHT_STRIDES,
                        COLUMNS, DEPTH, wide // OUTPUTS)
        # fmt: on
        results = pieces(whole, PIECE)
        for piece in tl.static_range(COLUMNS // PIECE):
            column = tile.column + piece * PIECE
            pre = plus_bias(results[piece], bias, tile, column, wide, OUTPUTS)
            linear = pre
            if gated:
                linear = results[COLUMNS // PIECE + piece]
                linear = plus_bias(linear, bias, tile, column, wide, OUTPUTS, OUTPUTS)
            if pre_activation is not None:
                store_rows(pre_activation, tile, column, pre, wide, OUTPUTS)
                if gated:
                    store_rows(pre_activation, tile, column, linear, wide, OUTPUTS, OUTPUTS)
            values, _, _ = activate(pre, linear, ACTIVATION)
            if seed is not None:
                values *= dropout_factors(tile.rows, column + tl.arange(0, PIECE), seed, dropout)
            store_rows(hidden, tile, column, values, OUTPUTS, OUTPUTS)


@triton.jit
def _prefetch_tile(
    saved: tl.tensor, tile: Tile, WIDE: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """Lets the pre-activation travel to L2 during the product."""
    step: tl.constexpr = min(COLUMNS, 512 // saved.dtype.element_ty.primitive_bitwidth)  # 64 bytes
    columns = tl.minimum(tile.column + tl.arange(0, COLUMNS // step) * step, OUTPUTS - 1)
    rows = tl.where(tile.ok, tile.rows, tile.first).to(tl.int64)
    for half in tl.static_range(WIDE // OUTPUTS):
        prefetch(saved + rows[:, None] * WIDE + half * OUTPUTS + columns[None, :])


@triton.jit
def _load_piece(
    saved: tl.tensor,
    tile: Tile,
    piece: tl.constexpr,
    WIDE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The two arguments of `activate`."""
    column = tile.column + piece * PIECE
    first = load_rows(saved, tile, column, WIDE, OUTPUTS, PIECE)
    second = first
    if WIDE > OUTPUTS:
        second = load_rows(saved + OUTPUTS, tile, column, WIDE, OUTPUTS, PIECE)
    return first, second


@triton.jit
def hidden_grad_kernel(
    x: tl.tensor,
    x_token: tl.tensor,
    offsets: tl.tensor,
    weight: tl.tensor,
    token: tl.tensor,
    gate: tl.tensor,
    slot: tl.tensor,
    seed: tl.tensor,
    pre_activation: tl.tensor,
    grad_pre_activation: tl.tensor,
    gated_hidden: tl.tensor,
    dots: tl.tensor,
    length: tl.int32,
    tokens: tl.int32,
    dropout: tl.float32,
    x_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    WEIGHT_STRIDES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    PERSISTENT: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """Takes the output's gradient x back through the second matmul and the activation.

        grad = x[x_token] @ weight[i].T, the hidden state's gradient before the gate
        grad_pre_activation = gate * grad * activation'(pre_activation)
        gated_hidden = gate * hidden, which the second weight's gradient needs
        dots [across, length] = each tile's share of dot(grad, hidden), the gate's gradient

    Tiles are those of `hidden_kernel`. Without `x_token`, x has been gathered. The seed and any
    result may be None.
    """
    gated: tl.constexpr = ACTIVATION == "swiglu"
    wide: tl.constexpr = 2 * OUTPUTS if gated else OUTPUTS
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    schedule = row_schedule(offsets, length, EXPERTS, EXPERT_BLOCK, ROWS, across)
    if tl.program_id(0) >= schedule.tiles:
        return
    for turn in tl.range(turns(schedule.tiles, PERSISTENT), flatten=PERSISTENT):
        tile = tile_of_turn(schedule, turn, ROWS, COLUMNS, across)
        sources, found = tokens_of(token, tile, tokens)
        gates = gates_of(gate, slot, tile.rows, sources, found, TOP_K)
        _prefetch_tile(pre_activation, tile, wide, OUTPUTS, COLUMNS)
        # fmt: off
        whole = product(x, x_token, weight, tile, tokens, x_stride, INPUTS, OUTPUTS, WEIGHT_STRIDES,
                        COLUMNS, DEPTH)
        # fmt: on
        # Rounded, as an unfused layer would, it leaves half of its registers to the loads below.
        grads = pieces(whole.to(pre_activation.dtype.element_ty), PIECE)
        dot = tl.zeros((ROWS,), tl.float32)
        # A load cannot pass the stores before it, so each is issued some pieces before its use.
        loaded: tl.tuple = ()
        for piece in tl.static_range(min(AHEAD, COLUMNS // PIECE)):
            loaded += (_load_piece(pre_activation, tile, piece, wide, OUTPUTS, PIECE),)
        for piece in tl.static_range(COLUMNS // PIECE):
            if piece + AHEAD < COLUMNS // PIECE:
                loaded += (_load_piece(pre_activation, tile, piece + AHEAD, wide, OUTPUTS, PIECE),)
            column, grad = tile.column + piece * PIECE, grads[piece].to(tl.float32)
            pre, linear = loaded[piece][0].to(tl.float32), loaded[piece][1].to(tl.float32)
            values, slope, linear_slope = activate(pre, linear, ACTIVATION)
            scale = gates
            if seed is not None:
                kept = dropout_factors(tile.rows, column + tl.arange(0, PIECE), seed, dropout)
                grad, scale = grad * kept, gates * kept
            dot += tl.sum(grad * values, 1)
            if gated_hidden is not None:
                store_rows(gated_hidden, tile, column, scale * values, OUTPUTS, OUTPUTS)
            if grad_pre_activation is not None:
                grad *= gates
                store_rows(grad_pre_activation, tile, column, grad * slope, wide, OUTPUTS)
                if gated:
                    grad *= linear_slope
                    store_rows(grad_pre_activation, tile, column, grad, wide, OUTPUTS, OUTPUTS)
        if dots is not None:
            tl.store(
                dots + (tile.column // COLUMNS).to(tl.int64) * length + tile.rows, dot, tile.ok
            )
