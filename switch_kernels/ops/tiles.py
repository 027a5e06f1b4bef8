"""What the Triton kernels share: tile loads and stores, and exact products."""

import triton
import triton.language as tl


@triton.jit
def _addresses(
    base: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    row_stride: tl.tensor,
    COLUMN_STRIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Every tile's offsets are made here, in 64 bits. `columns` is a block that starts in range."""
    starts = base + rows.to(tl.int64)[:, None] * row_stride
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
    row_stride: tl.tensor,
    COLUMN_STRIDE: tl.constexpr = 1,
) -> tl.tensor:
    """`matrix[rows, columns]`, with zeros for other rows than `row_ok` and past `WIDTH`."""
    at, inside = _addresses(base, rows, row_ok, columns, WIDTH, row_stride, COLUMN_STRIDE)
    return tl.load(at, mask=inside, other=0.0)


@triton.jit
def store_tile(
    base: tl.tensor,
    rows: tl.tensor,
    row_ok: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    values: tl.tensor,
    STRIDE: tl.constexpr = 0,
) -> None:
    """Rounds `values` into a matrix whose rows are `STRIDE` apart, or else contiguous."""
    at, inside = _addresses(base, rows, row_ok, columns, WIDTH, STRIDE if STRIDE else WIDTH, 1)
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
    a: tl.tensor, b: tl.tensor, high: tl.tensor, low: tl.tensor, COMPUTED: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Adds `a @ b` to the fp32 sum `total(high, low)`, on tensor cores, to 16 bits or better.

    Two 16-bit tiles of one type multiply exactly. Otherwise each tile that is not bf16 is split
    into two bf16 terms; fp16 terms would underflow. The small products have a sum of their own,
    since tensor cores truncate the sum at every step. `COMPUTED` says that `a` is not as loaded.
    """
    if a.dtype == b.dtype and a.dtype != tl.float32:
        high = tl.dot(a, b, high)
        if COMPUTED:
            high = _awaited(high)
    else:
        high = tl.dot(_leading(a), _leading(b), high)
        if a.dtype != tl.bfloat16:
            low = tl.dot(_remainder(a), _leading(b), low)
        if b.dtype != tl.bfloat16:
            low = tl.dot(_leading(a), _remainder(b), low)
        if b.dtype == tl.bfloat16:  # Triton waits of its own accord where it computes `b`
            low = _awaited(low)
    return high, low


@triton.jit
def _awaited(product: tl.tensor) -> tl.tensor:
    """Makes the program wait for the product, and for all before it.

    Hopper reads a computed left operand from registers while the program runs on, and ptxas before
    13.3 may reuse those in the loop's next step (triton-lang/triton#9433). Adding zero turns -0
    into 0, so no compiler drops it.
    """
    return product + 0.0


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
def load_weight(
    weight: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    shift: tl.tensor = 0,
) -> tl.tensor:
    """`weight[outputs + shift, inputs].T`, with zeros from `OUTPUTS` and `INPUTS` on."""
    input_at, output_at = inputs.to(tl.int64), (outputs + shift).to(tl.int64)
    input_ok, output_ok = within(inputs, INPUTS), within(outputs, OUTPUTS)
    if OUTPUT_STRIDE == 1:  # loaded along the contiguous dimension, whichever that is
        at = weight + input_at[:, None] * INPUT_STRIDE + output_at[None, :]
        tile = tl.load(at, mask=input_ok[:, None] & output_ok[None, :], other=0.0)
    else:
        at = weight + output_at[:, None] * OUTPUT_STRIDE + input_at[None, :] * INPUT_STRIDE
        tile = tl.load(at, mask=output_ok[:, None] & input_ok[None, :], other=0.0).T
    return tile


@triton.jit
def within(block: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """`block < SIZE`, for an aligned block that starts in range. Free if blocks fill the size."""
    return tl.full(block.shape, True, tl.int1) if SIZE % block.shape[0] == 0 else block < SIZE


@triton.jit
def load_vector(values: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """A `[SIZE]` tensor, padded with zeros to `BLOCK`."""
    lanes = tl.arange(0, BLOCK)
    return tl.load(values + lanes, mask=lanes < SIZE, other=0)
