"""What the Triton kernels share: tile loads and stores, exact products and the softmax."""

import triton
import triton.language as tl

from switch_kernels.kernels.noise import jittered


@triton.jit
def _addresses(
    base: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Every tile's offsets are made here, in 64 bits. `columns` is a block that starts in range."""
    starts = base + rows.to(tl.int64)[:, None] * ROW_STRIDE
    inside = row_ok[:, None]
    if WIDTH % columns.shape[0] != 0:
        inside = inside & (columns < WIDTH)[None, :]
    return starts + columns.to(tl.int64)[None, :] * COLUMN_STRIDE, inside


@triton.jit
def load_tile(
    base: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tl.tensor:
    """`matrix[rows, columns]`, with zeros for other rows than `row_ok` and past `WIDTH`."""
    at, inside = _addresses(base, rows, row_ok, columns, WIDTH, ROW_STRIDE, COLUMN_STRIDE)
    return tl.load(at, mask=inside, other=0.0)


@triton.jit
def store_tile(
    base: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    values: tl.tensor,
) -> None:
    """Rounds `values` into a contiguous matrix."""
    at, inside = _addresses(base, rows, row_ok, columns, WIDTH, WIDTH, 1)
    tl.store(at, values.to(base.dtype.element_ty), mask=inside)


@triton.jit
def tile_indices(
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows and columns. Neighbouring programs share rows, and find them in L2."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _remainder(value: tl.tensor) -> tl.tensor:
    """What rounding to bf16 loses, itself in bf16."""
    return (value.to(tl.float32) - _leading(value).to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _leading(value: tl.tensor) -> tl.tensor:
    if value.dtype != tl.bfloat16:
        value = value.to(tl.float32).to(tl.bfloat16)
    return value


@triton.jit
def accumulate(
    a: tl.tensor, b: tl.tensor, high: tl.tensor, low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Adds `a @ b` to the fp32 sum `total(high, low)`, on tensor cores, to 16 bits or better.

    Two 16-bit tiles of one type multiply exactly. Otherwise each tile that is not bf16 is split
    into two bf16 terms; fp16 terms would underflow. The small products have a sum of their own,
    since tensor cores truncate the sum at every step.
    """
    if a.dtype == b.dtype and a.dtype != tl.float32:
        high = tl.dot(a, b, high)
    else:
        high = tl.dot(_leading(a), _leading(b), high)
        if a.dtype != tl.bfloat16:
            low = tl.dot(_remainder(a), _leading(b), low)
        if b.dtype != tl.bfloat16:
            low = tl.dot(_leading(a), _remainder(b), low)
    return high, low


@triton.jit
def total(high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """Ends `accumulate`. Splitting an infinity leaves NaN in `low`, and `high` is then right."""
    return tl.where(tl.abs(low) < float("inf"), high + low, high)


@triton.jit
def narrowed(operand: tl.tensor, other: tl.tensor) -> tl.tensor:
    """The operand in the other one's type if that has 16 bits, which saves the split."""
    if other.dtype != tl.float32 and operand.dtype != other.dtype:
        operand = operand.to(tl.float32).to(other.dtype)
    return operand


@triton.jit
def rows_times_weight(
    x: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    weight: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STRIDES: tl.constexpr,
    DEPTH: tl.constexpr,
    NARROW: tl.constexpr,
    seed: tl.tensor = None,
    jitter: tl.tensor = None,
) -> tl.tensor:
    """`x[rows] @ weight[outputs].T` in fp32, for a weight of `[OUTPUTS, INPUTS]`.

    `STRIDES` holds x's row stride and then the weight's two strides. With a seed, x is jittered.
    """
    high = tl.zeros((rows.shape[0], outputs.shape[0]), tl.float32)
    low = tl.zeros_like(high)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        a = load_tile(x, rows, row_ok, inputs, INPUTS, STRIDES[0])
        if seed is not None:
            a = jittered(a, rows, inputs, seed, jitter)
        if STRIDES[1] == 1:  # loaded along the contiguous dimension, whichever that is
            b = load_tile(weight, inputs, inputs < INPUTS, outputs, OUTPUTS, STRIDES[2])
        else:
            in_range = outputs < OUTPUTS
            b = load_tile(weight, outputs, in_range, inputs, INPUTS, STRIDES[1], STRIDES[2]).T
        if NARROW:
            b = narrowed(b, a)
        high, low = accumulate(a, b, high, low)
    return total(high, low)


@triton.jit
def softmax(logits: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each row's probabilities, largest logit, largest probability and logsumexp.

    Columns from `EXPERTS` on count as -inf. A NaN makes its row's probabilities NaN.
    """
    if logits.shape[1] > EXPERTS:
        logits = tl.where(tl.arange(0, logits.shape[1])[None, :] < EXPERTS, logits, -float("inf"))
    top = tl.max(tl.where(logits == logits, logits, float("inf")), 1)
    powers = tl.exp(logits - top[:, None])
    power_sum = tl.sum(powers, 1)
    gate = 1.0 / power_sum
    return powers * gate[:, None], top, gate, top + tl.log(power_sum)


@triton.jit
def row_span(
    offsets: tl.tensor, expert: tl.tensor, length: tl.tensor, has_offset: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """An expert's first row and row count, kept within `length` rows whatever `offsets` holds.

    The expert after the last has no offset, and gets the unused rows.
    """
    first = tl.load(offsets + expert - 1, mask=expert > 0, other=0)
    end = tl.load(offsets + expert, mask=has_offset, other=length)
    first = tl.minimum(tl.maximum(first, 0), length)
    return first, tl.minimum(tl.maximum(end, first), length) - first
