"""Weight gradients: `left.T @ right` over runs of rows, for the router and for the experts."""

import torch
import triton.language as tl
from torch import Tensor

from switch_kernels.kernels import tuning
from switch_kernels.kernels.launch import Launcher, block_for, cdiv, kernel
from switch_kernels.kernels.noise import jittered
from switch_kernels.kernels.strides import as_rows
from switch_kernels.kernels.tiles import (
    accumulate,
    load_tile,
    narrowed,
    row_span,
    store_tile,
    total,
)


@kernel
def outer_kernel(
    left: tl.tensor,
    right: tl.tensor,
    offsets: tl.tensor,
    expert: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    run_length: tl.int32,
    jitter: tl.float32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out[run] = left[rows].T @ right[rows]`, of `[HEIGHT, WIDTH]`, for each run of rows.

    A program owns `ROWS` x `COLUMNS` of one run's result. Runs end at `offsets`, or without them
    after every `run_length` rows. If `expert` is given, rows where it is negative are not read.
    With a seed, `right` is jittered.
    """
    down: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    run = tl.program_id(0) // (down * across)
    lefts = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    rights = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    if offsets is None:
        first = run * run_length
        size = tl.minimum(run_length, length - first)
    else:
        first, size = row_span(offsets, run, length, True)

    # Hopper's asynchronous products need 64 rows, so a flatter tile is computed transposed.
    flip: tl.constexpr = ROWS < 64
    high = tl.zeros((COLUMNS, ROWS) if flip else (ROWS, COLUMNS), tl.float32)
    low = tl.zeros_like(high)
    for step in range(size // DEPTH + (size % DEPTH > 0)):
        place = step * DEPTH + tl.arange(0, DEPTH)
        rows, ok = first + place, place < size
        a = load_tile(left, rows, ok, lefts, HEIGHT, STRIDES[0])
        if expert is not None:
            ok = tl.load(expert + rows, mask=ok, other=-1) >= 0
        b = load_tile(right, rows, ok, rights, WIDTH, STRIDES[1])
        if seed is not None:
            b = narrowed(jittered(b, rows, rights, seed, jitter), a)
        if flip:
            high, low = accumulate(b.T, a, high, low)
        else:
            high, low = accumulate(a.T, b, high, low)
    result = total(high, low)
    out += run.to(tl.int64) * HEIGHT * WIDTH
    store_tile(out, lefts, lefts < HEIGHT, rights, WIDTH, result.T if flip else result)


@kernel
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


def _tiling(config: tuning.Config, height: int, width: int) -> tuple[int, int, int]:
    """A tile's rows and columns, and the tiles in one run's result."""
    rows, columns = block_for(height, config.rows), block_for(width, config.columns)
    return rows, columns, cdiv(height, rows) * cdiv(width, columns)


def outer(
    launcher: Launcher,
    out: Tensor,
    left: Tensor,
    right: Tensor,
    config: tuning.Config,
    offsets: Tensor | None = None,
    expert: Tensor | None = None,
    run_length: int = 0,
    seed: Tensor | None = None,
    jitter: float = 0.0,
) -> None:
    """Launches `outer_kernel` for `out [runs, height, width]`."""
    runs, height, width = out.shape
    left, length, left_stride = as_rows(left)
    right, _, right_stride = as_rows(right)
    rows, columns, tiles = _tiling(config, height, width)
    launcher.triton(
        outer_kernel,
        runs * tiles,
        (left, right, offsets, expert, seed, out),
        (length, run_length, jitter),
        HEIGHT=height,
        WIDTH=width,
        STRIDES=(left_stride, right_stride),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=config.depth,
        num_warps=config.warps,
        # Rows that wait for `expert` get only half of the pipeline's stages.
        num_stages=config.stages if expert is None else 2 * config.stages - 1,
    )


def router_weight_grad(
    launcher: Launcher,
    out: Tensor,
    grad_logits: Tensor,
    x: Tensor,
    expert: Tensor | None,
    seed: Tensor | None,
    jitter: float,
) -> None:
    """`out = grad_logits.T @ (x * noise)`, in as many runs of tokens as fill the GPU."""
    (tokens, experts), width = grad_logits.shape, out.shape[1]
    split = tuning.needs_split(grad_logits.dtype, x.dtype)
    config = tuning.config("weight_grad", split, experts, tokens)
    multiprocessors = launcher.limits.multiprocessors
    wanted = max(1, config.waves * multiprocessors // _tiling(config, experts, width)[2])
    # A run of 4 N tokens is twice the bytes of its fp32 partial; shorter ones would not pay.
    run_length = cdiv(max(cdiv(tokens, wanted), 4 * experts), config.depth) * config.depth
    runs = cdiv(tokens, run_length)
    partials = launcher.scratch((runs, experts, width), torch.float32)
    outer(
        launcher,
        partials,
        grad_logits,
        x,
        config,
        None,
        expert,
        min(run_length, tokens),
        seed,
        jitter,
    )
    size = experts * width
    columns = max(32, block_for(size // (2 * multiprocessors), 1024))
    launcher.triton(
        sum_runs_kernel,
        cdiv(size, columns),
        (partials, out),
        (runs,),
        SIZE=size,
        COLUMNS=columns,
        DEPTH=1024 // columns,
    )
