"""The kernels for the gradient of the router's weight, a sum over all tokens."""

import triton
import triton.language as tl

from switch_kernels.ops.noise import jittered
from switch_kernels.ops.tiles import accumulate, load_tile, narrowed, store_tile, total


@triton.jit
def router_grad_kernel(
    grad_logits: tl.tensor,
    x: tl.tensor,
    expert: tl.tensor,
    seed: tl.tensor,
    partials: tl.tensor,
    tokens: tl.int32,
    run_length: tl.int32,
    jitter: tl.float32,
    x_stride: tl.int64,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`partials[run] = grad_logits.T @ (x * noise)`, of `[N, d]`, over each run of tokens.

    A program owns `ROWS` x `COLUMNS` of one run's result. With `expert`, padding is not read.
    """
    down: tl.constexpr = (EXPERTS + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    run = tl.program_id(0) // (down * across)
    experts = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    size = tl.minimum(run_length, tokens - run * run_length)

    # Hopper's asynchronous products need 64 rows, so a flatter tile is computed transposed.
    flip: tl.constexpr = ROWS < 64
    high = tl.zeros((COLUMNS, ROWS) if flip else (ROWS, COLUMNS), tl.float32)
    low = tl.zeros_like(high)
    steps = (size - 1) // DEPTH + 1
    tl.assume(steps > 0)  # a path round the loop makes ptxas serialise the products
    for step in range(steps):
        place = step * DEPTH + tl.arange(0, DEPTH)
        token, ok = run * run_length + place, place < size
        a = load_tile(grad_logits, token, ok, experts, EXPERTS, EXPERTS)
        if expert is not None:
            ok = tl.load(expert + token * TOP_K, mask=ok, other=-1) >= 0
        b = load_tile(x, token, ok, columns, WIDTH, x_stride)
        if seed is not None:
            b = narrowed(jittered(b, token, columns, seed, jitter), a)
        if flip:
            high, low = accumulate(b.T, a, high, low, seed is not None)
        else:
            high, low = accumulate(a.T, b, high, low, seed is not None)
    result = total(high, low)
    partials += run.to(tl.int64) * EXPERTS * WIDTH
    store_tile(partials, experts, experts < EXPERTS, columns, WIDTH, result.T if flip else result)


@triton.jit
def sum_runs_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    runs: tl.int32,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out [SIZE] = partials [runs, SIZE].sum(0)`, in a fixed order. A program owns `COLUMNS`."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((DEPTH, COLUMNS), tl.float32)
    for start in tl.range(0, runs, DEPTH, loop_unroll_factor=4):
        run = start + tl.arange(0, DEPTH)
        sums += load_tile(partials, run, run < runs, columns, SIZE, SIZE)
    tl.store(out + columns, tl.sum(sums, 0).to(out.dtype.element_ty), mask=columns < SIZE)
