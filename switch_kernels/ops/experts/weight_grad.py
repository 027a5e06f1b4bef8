"""The kernels for the gradients of the experts' weights and biases, and of the gates."""

import triton
import triton.language as tl

from switch_kernels.ops.experts.operands import gates_of, load_rows, pieces, tokens_of
from switch_kernels.ops.experts.schedule import Tile, in_bands, row_span, turns
from switch_kernels.ops.tiles import accumulate, load_tile, store_tile, total


@triton.jit
def _run_of_rows(
    expert: tl.tensor, first: tl.tensor, size: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr
) -> Tile:
    start, lanes = step * DEPTH, tl.arange(0, DEPTH)
    return Tile(expert, first, size, start, first + start + lanes, lanes < size - start, step)


@triton.jit
def _operand(
    matrix: tl.tensor,
    token: tl.tensor,
    run: Tile,
    column: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if token is None:
        values = load_rows(matrix, run, column, stride, WIDTH, COLUMNS)
    else:
        sources, found = tokens_of(token, run, tokens)
        values = load_tile(matrix, sources, found, column + tl.arange(0, COLUMNS), WIDTH, stride)
    return values


@triton.jit
def weight_grad_kernel(
    left: tl.tensor,
    left_token: tl.tensor,
    right: tl.tensor,
    right_token: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    tokens: tl.int32,
    left_stride: tl.int64,
    right_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """`out[i] = left.T @ right`, of `[HEIGHT, WIDTH]`, over the rows of each expert i.

    A tile is `ROWS` x `COLUMNS` of one expert's result. An operand with a token map is gathered
    from the tokens' rows. An idle expert gets zeros.
    """
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for turn in tl.range(turns(EXPERTS * down * across, PERSISTENT), flatten=PERSISTENT):
        index = tl.program_id(0) + turn * tl.num_programs(0)
        expert = index // (down * across)
        row, column = in_bands(index % (down * across), down, across)
        row, column = row * ROWS, column * COLUMNS
        first, size = row_span(offsets, length, expert, EXPERTS, EXPERT_BLOCK)
        high = tl.zeros((ROWS, COLUMNS), tl.float32)
        low = high
        steps = tl.maximum(size - 1, 0) // DEPTH + 1
        tl.assume(steps > 0)  # lets the two loops be fused
        for step in range(steps):
            run = _run_of_rows(expert, first, size, step, DEPTH)
            a = _operand(left, left_token, run, row, tokens, left_stride, HEIGHT, ROWS)
            b = _operand(right, right_token, run, column, tokens, right_stride, WIDTH, COLUMNS)
            high, low = accumulate(a.T, b, high, low)
        results = pieces(total(high, low), PIECE)
        for piece in tl.static_range(COLUMNS // PIECE):
            start = column + piece * PIECE
            if isinstance(out, tl.tensor_descriptor):
                out.store(
                    [expert, row, start], results[piece].to(out.dtype).reshape(1, ROWS, PIECE)
                )
            else:
                rows, columns = row + tl.arange(0, ROWS), start + tl.arange(0, PIECE)
                own, ok = (
                    out + expert.to(tl.int64) * HEIGHT * WIDTH,
                    (rows < HEIGHT) & (start < WIDTH),
                )
                store_tile(own, rows, ok, columns, WIDTH, results[piece])


@triton.jit
def bias_grad_kernel(
    grad: tl.tensor,
    token: tl.tensor,
    gate: tl.tensor,
    slot: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    tokens: tl.int32,
    grad_stride: tl.int64,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[i]`, the sum of `grad`, or of `gate * grad[token]`, over the rows of each expert i.

    A program owns `COLUMNS` of one expert's sum.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    expert, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    first, size = row_span(offsets, length, expert, EXPERTS, EXPERT_BLOCK)
    sums = tl.zeros((DEPTH, COLUMNS), tl.float32)
    for step in range(size // DEPTH + (size % DEPTH > 0)):
        run = _run_of_rows(expert, first, size, step, DEPTH)
        values = _operand(grad, token, run, column, tokens, grad_stride, WIDTH, COLUMNS)
        values = values.to(tl.float32)
        if token is not None:
            sources, found = tokens_of(token, run, tokens)
            values *= gates_of(gate, slot, run.rows, sources, found, TOP_K)
        sums += values
    columns = column + tl.arange(0, COLUMNS)
    result = tl.sum(sums, 0).to(out.dtype.element_ty)
    tl.store(out + expert.to(tl.int64) * WIDTH + columns, result, mask=columns < WIDTH)


@triton.jit
def gate_grad_kernel(
    dots: tl.tensor,
    slot: tl.tensor,
    expert: tl.tensor,
    grad: tl.tensor,
    bias: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    grad_stride: tl.int64,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ACROSS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out [T, k] = dots[:, slot].sum(0) + dot(grad[token], bias[expert]) + added`.

    A program owns `ROWS` choices. One without a slot gets only `added`. That and the output bias
    may be None.
    """
    choice = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(slot + choice, mask=choice < length, other=-1)
    found = (rows >= 0) & (rows < length)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, ACROSS, COLUMNS):
        shares = start + tl.arange(0, COLUMNS)[None, :]
        at = dots + shares.to(tl.int64) * length + rows[:, None]
        sums += tl.load(at, mask=found[:, None] & (shares < ACROSS), other=0.0)
    if bias is not None:
        chosen = tl.load(expert + choice, mask=found, other=-1)
        found &= (chosen >= 0) & (chosen < EXPERTS)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)
            grads = load_tile(grad, choice // TOP_K, found, columns, WIDTH, grad_stride)
            biases = load_tile(bias, chosen, found, columns, WIDTH, WIDTH)
            sums += grads.to(tl.float32) * biases.to(tl.float32)
    result = tl.sum(sums, 1)
    if added is not None:
        result += tl.load(added + choice, mask=choice < length, other=0.0)
    tl.store(out + choice, result, mask=choice < length)
