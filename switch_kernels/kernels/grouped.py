"""The experts' matmuls over runs of rows: torch's `grouped_mm` where it serves, else Triton."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from switch_kernels.kernels import replay, tuning
from switch_kernels.kernels.launch import Launcher, block_for, cdiv, kernel
from switch_kernels.kernels.outer import outer
from switch_kernels.kernels.strides import as_rows
from switch_kernels.kernels.tiles import row_span, rows_times_weight, store_tile
from switch_kernels.runtime import backend

NewOutput = Callable[..., Tensor]

# From this many rows per expert, one cast of all weights costs less than a cast in every tile.
_ROWS_WORTH_A_CAST = 64


@triton.jit
def _owner(
    offsets: tl.tensor, tile: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The last expert whose first tile, `first_row // ROWS + expert`, is not after `tile`.

    That numbering leaves every expert enough tiles, and can be searched without a running sum.
    """
    low = tl.zeros_like(tile)
    high = low + EXPERTS
    while low < high:
        middle = (low + high + 1) // 2
        started = tl.load(offsets + middle - 1) // ROWS + middle <= tile
        low = tl.where(started, middle, low)
        high = tl.where(started, high, middle - 1)
    return low


@kernel
def grouped_matmul_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    STRIDES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`out [length, OUTPUTS] = x @ weight[i].T` over each expert's rows, and zero after the last.

    A program owns `ROWS` rows of one expert and `COLUMNS` outputs. One without rows reads no
    weight.
    """
    across: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0) // across
    outputs = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    expert = _owner(offsets, tile, EXPERTS, ROWS)
    first, size = row_span(offsets, expert, length, expert < EXPERTS)
    start = (tile - first // ROWS - expert).to(tl.int64) * ROWS
    if start < 0 or start >= size:
        return
    place = start + tl.arange(0, ROWS)
    rows, ok = first + place, place < size
    if expert == EXPERTS:
        store_tile(out, rows, ok, outputs, OUTPUTS, tl.zeros((ROWS, COLUMNS), tl.float32))
        return
    weight += expert.to(tl.int64) * EXPERT_STRIDE
    result = rows_times_weight(
        x, rows, ok, weight, outputs, INPUTS, OUTPUTS, STRIDES, DEPTH, NARROW=True
    )
    store_tile(out, rows, ok, outputs, OUTPUTS, result)


def _suits_torch(matrix: Tensor) -> bool:
    """Not empty, with one unit stride in its last two, and aligned to 16 bytes throughout."""
    *outer_strides, second, last = matrix.stride()
    rows, columns = matrix.shape[-2:]
    return (
        rows > 0
        and ((last == 1 and second >= columns) or (second == 1 and last >= rows))
        and all(stride % 8 == 0 for stride in (*outer_strides, max(second, last), columns))
        and matrix.data_ptr() % 16 == 0
    )


def _torch_serves(a: Tensor, b: Tensor, offsets: Tensor, capabilities: tuple[int, ...]) -> bool:
    """Whether `grouped_mm` has a fast kernel. Otherwise it reads the offsets on the host."""
    return (
        a.dtype is b.dtype is torch.bfloat16
        and backend.limits(a.device).capability[0] in capabilities
        and offsets.numel() < 1024
        and not torch.is_anomaly_enabled()  # which would report NaN in the unwritten unused rows
        and _suits_torch(a)
        and _suits_torch(b)
    )


def grouped_matmul(new_output: NewOutput, x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    """`x @ weight[i].T` over each expert's rows, with the weight rounded to a 16-bit x's dtype."""
    if x.dtype is not weight.dtype and len(x) >= _ROWS_WORTH_A_CAST * len(weight):
        weight = weight.to(x.dtype)
    if x.stride(1) == 1 and _torch_serves(x, weight.mT, offsets, (9, 10)):
        return F.grouped_mm(x, weight.mT, offs=offsets.contiguous())
    return replay.run(new_output, _fill_matmul, (x, weight, offsets))


def grouped_outer(new_output: NewOutput, left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """`left.T @ right` over each expert's rows, stacked. An idle expert gets zeros."""
    # On Blackwell, grouped_mm has been reported to leave an idle expert's result non-zero.
    if left.stride(1) == right.stride(1) == 1 and _torch_serves(left, right, offsets, (9,)):
        return F.grouped_mm(left.T, right, offs=offsets.contiguous())
    return replay.run(new_output, _fill_outer, (left, right, offsets))


def _fill_matmul(
    launcher: Launcher, out: Tensor, x: Tensor, weight: Tensor, offsets: Tensor
) -> None:
    (length, inputs), (experts, outputs, _) = x.shape, weight.shape
    x, _, stride = as_rows(x)
    split = tuning.needs_split(x.dtype, weight.dtype)
    config = tuning.config("grouped_matmul", split, experts, length // experts)
    columns = block_for(outputs, config.columns)
    launcher.triton(
        grouped_matmul_kernel,
        (length // config.rows + experts + 1) * cdiv(outputs, columns),
        (x, weight, offsets.contiguous(), out),
        (length,),
        EXPERTS=experts,
        INPUTS=inputs,
        OUTPUTS=outputs,
        EXPERT_STRIDE=weight.stride(0),
        STRIDES=(stride, weight.stride(1), weight.stride(2)),
        ROWS=config.rows,
        COLUMNS=columns,
        DEPTH=block_for(inputs, config.depth),
        num_warps=config.warps,
        num_stages=config.stages,
    )


def _fill_outer(
    launcher: Launcher, out: Tensor, left: Tensor, right: Tensor, offsets: Tensor
) -> None:
    split, experts = tuning.needs_split(left.dtype, right.dtype), len(offsets)
    config = tuning.config("grouped_outer", split, experts, len(left) // experts)
    outer(launcher, out, left, right, config, offsets.contiguous())
