"""The kernels for the gradients of the experts' weights and biases, and of the gates."""

import triton
import triton.language as tl

from switch_kernels.ops.experts.operands import gates_of, load_rows, pieces, tokens_of
from switch_kernels.ops.experts.schedule import Tile, in_bands, load_offsets, row_sizes, row_span
from switch_kernels.ops.tiles import accumulate, load_tile, store_tile, total


@triton.jit
def _run_of_rows(
    expert: tl.tensor, first: tl.tensor, size: tl.tensor, step: tl.tensor, DEPTH: tl.constexpr
) -> Tile:
    start, lanes = step * DEPTH, tl.arange(0, DEPTH)
    return Tile(expert, first, size, start, first + start + lanes, lanes < size - start, step)


@triton.jit
def _store(
    out: tl.tensor,
    expert: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if isinstance(out, tl.tensor_descriptor):
        block = values.to(out.dtype).reshape(1, values.shape[0], values.shape[1])
        out.store([expert, row, column], block)
    else:
        rows, columns = row + tl.arange(0, values.shape[0]), column + tl.arange(0, values.shape[1])
        ok = (rows < HEIGHT) & (column < WIDTH)
        store_tile(out + expert.to(tl.int64) * HEIGHT * WIDTH, rows, ok, columns, WIDTH, values)


@triton.jit
def _locate(
    ends: tl.tensor, index: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A tile's expert, that expert's first row and row count, and its place in the result."""
    expert = index // (DOWN * ACROSS)
    first, size = row_span(ends, expert)
    row, column = in_bands(index % (DOWN * ACROSS), DOWN, ACROSS)
    return expert, first, size, row, column


@triton.jit
def _own_steps(
    ends: tl.tensor, EXPERTS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """The steps in this program's tiles, of which each expert has `TILES`. None is empty."""
    experts, programs = tl.arange(0, ends.shape[0]), tl.num_programs(0)
    before = tl.minimum(experts, EXPERTS) * TILES + programs - 1 - tl.program_id(0)
    own = tl.where(experts < EXPERTS, (before + TILES) // programs - before // programs, 0)
    return tl.sum(own * (tl.maximum(row_sizes(ends) - 1, 0) // DEPTH + 1))


@triton.jit
def weight_grad_kernel(
    left: tl.tensor,
    left_token: tl.tensor,
    right: tl.tensor,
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
    TRANSPOSED: tl.constexpr,
) -> None:
    """`out[i] = left.T @ right`, of `[HEIGHT, WIDTH]`, over the rows of each expert i.

    A tile is `ROWS` x `COLUMNS` of one expert's result. With `left_token`, the left operand is
    gathered from the tokens' rows. The result may be stored `TRANSPOSED`. Idle experts get zeros.
    """
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    ends = load_offsets(offsets, length, EXPERTS, EXPERT_BLOCK)
    index, step = tl.program_id(0), 0
    expert, first, size, row, column = _locate(ends, index, down, across)
    run = _run_of_rows(expert, first, size, step, DEPTH)
    sources = run.rows if left_token is None else tl.load(left_token + run.rows, run.ok, other=-1)
    high = tl.zeros((ROWS, COLUMNS), tl.float32)
    low = high
    # One loop over the steps of all this program's tiles, so that the next tile's rows arrive while
    # this one's result leaves. Triton flattens only loops whose inner length is fixed.
    for _ in range(_own_steps(ends, EXPERTS, down * across, DEPTH)):
        run = _run_of_rows(expert, first, size, step, DEPTH)
        top, start = row * ROWS, column * COLUMNS
        if left_token is None:
            a = load_rows(left, run, top, left_stride, HEIGHT, ROWS)
        else:
            found = (sources >= 0) & (sources < tokens)
            a = load_tile(left, sources, found, top + tl.arange(0, ROWS), HEIGHT, left_stride)
        b = load_rows(right, run, start, right_stride, WIDTH, COLUMNS)

        is_last = size - step * DEPTH <= DEPTH
        step += 1
        if is_last:
            index, step = index + tl.num_programs(0), 0
            expert, first, size, row, column = _locate(ends, index, down, across)
        if left_token is not None:  # a step early, or the rows' loads would wait for it
            upcoming = _run_of_rows(expert, first, size, step, DEPTH)
            sources = tl.load(left_token + upcoming.rows, upcoming.ok, other=-1)

        high, low = accumulate(a.T, b, high, low)
        if is_last:
            results = pieces(total(high, low), PIECE)
            for piece in tl.static_range(COLUMNS // PIECE):
                values, at = results[piece], start + piece * PIECE
                if TRANSPOSED:
                    _store(out, run.expert, at, top, values.T, WIDTH, HEIGHT)
                else:
                    _store(out, run.expert, top, at, values, HEIGHT, WIDTH)
            high, low = tl.zeros_like(high), tl.zeros_like(low)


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
    first, size = row_span(load_offsets(offsets, length, EXPERTS, EXPERT_BLOCK), expert)
    columns, sums = column + tl.arange(0, COLUMNS), tl.zeros((DEPTH, COLUMNS), tl.float32)
    for step in range(size // DEPTH + (size % DEPTH > 0)):
        run = _run_of_rows(expert, first, size, step, DEPTH)
        if token is None:
            sums += load_rows(grad, run, column, grad_stride, WIDTH, COLUMNS).to(tl.float32)
        else:
            sources, found = tokens_of(token, run, tokens)
            values = load_tile(grad, sources, found, columns, WIDTH, grad_stride).to(tl.float32)
            sums += values * gates_of(gate, slot, run.rows, sources, found, TOP_K)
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
