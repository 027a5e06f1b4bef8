"""Launches the router's forward pass: choose, scan and assign."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from switch_kernels.kernels import tuning
from switch_kernels.kernels.choice import choose_kernel, logits_kernel
from switch_kernels.kernels.launch import Launcher, block_for, cdiv, kernel, power_of_two
from switch_kernels.kernels.slots import FILL_ROWS, assign_kernel, count_kernel, scan_kernel
from switch_kernels.kernels.strides import as_rows, dense

# Up to here one tile holds all of a token's logits. Past it the router is compute-bound, and a
# matmul of its own pays.
MAX_FUSED_EXPERTS = 128
# The logits that a program holds in registers at a time, when it loads them.
LOGITS_PER_STEP = 4096
_FILL_ROWS: int = FILL_ROWS.value


@kernel
def route_one_tile_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    logits: tl.tensor,
    expert: tl.tensor,
    gate: tl.tensor,
    tallies: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    kept: tl.tensor,
    prob_sum: tl.tensor,
    slot: tl.tensor,
    token: tl.tensor,
    offsets: tl.tensor,
    aux_loss: tl.tensor,
    z_loss: tl.tensor,
    tokens: tl.int32,
    capacity: tl.int32,
    buffer_rows: tl.int32,
    jitter: tl.float32,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    STRIDES: tl.constexpr,
    TILE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PACKED: tl.constexpr,
) -> None:
    """All three steps in one program, for one group that fits one tile, as in a decode step."""
    one = tl.full((), 1, tl.int32)
    # fmt: off
    choose_kernel(x, weight, bias, mask, seed, logits, expert, gate, tallies, sums, tokens, one,
                  jitter, WIDTH, EXPERTS, STRIDES, TILE, ROWS, COLUMNS, DEPTH)
    tl.debug_barrier()
    scan_kernel(tallies, sums, counts, kept, prob_sum, one, one, one, capacity, EXPERTS, COLUMNS, 1)
    tl.debug_barrier()
    assign_kernel(expert, None, tallies, sums, counts, kept, prob_sum, slot, token, offsets,
                  aux_loss, z_loss, one, tokens, one, one, capacity, buffer_rows,
                  EXPERTS, PACKED, TILE, COLUMNS, True)
    # fmt: on


def route(
    launcher: Launcher,
    out: tuple[Tensor, ...],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    capacity: int,
    groups: int,
    by_gate: bool,
    packed: bool,
    seed: Tensor | None,
    jitter: float,
) -> None:
    """Fills `Routing`'s tensors. Without a weight, x holds the logits."""
    expert, gate, slot, token, logits, counts, kept, offsets, prob_sum, aux_loss, z_loss = out
    (tokens, experts), buffer_rows = logits.shape, token.numel()
    if groups == 0 or (packed and not by_gate and capacity * groups >= tokens):
        groups = 1  # nothing is dropped, so groups would change no slot
        capacity = max(capacity, tokens)
    bias, mask = dense(bias), dense(mask)
    choose_args, constants = _choice(launcher, x, weight, bias, mask, seed, jitter, logits)
    tile, columns = constants["TILE"], constants["COLUMNS"]
    group_size = tokens // groups
    group_tiles, sum_tiles = cdiv(group_size, tile), cdiv(tokens, tile)
    tiles = groups * group_tiles
    tallies = launcher.scratch((experts, 2 * tiles + groups), torch.int32)
    sums = launcher.scratch((experts + 1, sum_tiles), torch.float32)
    totals = (tallies, sums, counts, kept, prob_sum)
    results = (slot, token, offsets, aux_loss, z_loss)

    if tiles == 1 and not by_gate and experts <= MAX_FUSED_EXPERTS and buffer_rows <= _FILL_ROWS:
        tensors = (*choose_args, expert, gate, *totals, *results)
        sizes = (tokens, capacity, buffer_rows, jitter)
        launcher.triton(route_one_tile_kernel, 1, tensors, sizes, **constants, PACKED=packed)
        return

    recount = by_gate or (groups > 1 and group_size % tile != 0)
    tensors = (*choose_args, expert, gate, None if recount else tallies, sums)
    launcher.triton(choose_kernel, sum_tiles, tensors, (tokens, groups, jitter), **constants)
    order = None
    if by_gate:
        order = gate.view(groups, group_size).argsort(dim=1, descending=True, stable=True)
    if recount:
        launcher.triton(
            count_kernel,
            tiles,
            (expert, order, tallies),
            (groups, group_size, group_tiles),
            EXPERTS=experts,
            TILE=tile,
            COLUMNS=min(columns, 64),
        )
    # About a program per multiprocessor, each with few, long steps.
    rows = min(32, power_of_two(cdiv(experts, launcher.limits.multiprocessors)))
    launcher.triton(
        scan_kernel,
        cdiv(experts, rows),
        totals,
        (groups, group_tiles, sum_tiles, capacity),
        EXPERTS=experts,
        ROWS=rows,
        DEPTH=1024 // rows,
    )
    launcher.triton(
        assign_kernel,
        1 + tiles + cdiv(buffer_rows, _FILL_ROWS),
        (expert, order, *totals, *results),
        (groups, group_size, group_tiles, sum_tiles, capacity, buffer_rows),
        EXPERTS=experts,
        PACKED=packed,
        TILE=tile,
        COLUMNS=columns,
        ALONE=False,
        num_warps=8 if tile > 64 else 4,
    )


def _choice(
    launcher: Launcher,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    jitter: float,
    logits: Tensor,
) -> tuple[tuple[Tensor | None, ...], dict[str, Any]]:
    """`choose_kernel`'s first tensors and its constants. Computes the logits if it cannot."""
    (tokens, experts), width = logits.shape, x.shape[-1]
    x, _, stride = as_rows(x)
    columns = block_for(experts)
    store: Tensor | None = logits
    if weight is not None and experts > MAX_FUSED_EXPERTS:
        _compute_logits(launcher, x, stride, weight, bias, mask, seed, jitter, logits)
        x, width, stride = logits, experts, experts
        weight = bias = seed = store = None
    if weight is None:
        config = tuning.config("route_logits", False, experts, tokens)
        rows, depth = min(config.rows, LOGITS_PER_STEP // columns), 0
        strides: tuple[int, ...] = (stride,)
    else:
        config = tuning.config("route", _splits(x, weight, seed), experts, tokens)
        rows, depth = config.rows, block_for(width, config.depth)
        strides = (stride, *weight.stride())
    return (x, weight, bias, mask, seed, store), {
        "WIDTH": width,
        "EXPERTS": experts,
        "STRIDES": strides,
        "TILE": config.rows,
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": depth,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


def _splits(x: Tensor, weight: Tensor, seed: Tensor | None) -> bool:
    """Jittered tokens stay in fp32: in bf16, a jitter of 0.01 would leave four distinct factors."""
    return seed is not None or tuning.needs_split(x.dtype, weight.dtype)


def _compute_logits(
    launcher: Launcher,
    x: Tensor,
    stride: int,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    seed: Tensor | None,
    jitter: float,
    logits: Tensor,
) -> None:
    (tokens, experts), width = logits.shape, weight.shape[1]
    config = tuning.config("logits", _splits(x, weight, seed), experts, tokens)
    launcher.triton(
        logits_kernel,
        cdiv(tokens, config.rows) * cdiv(experts, config.columns),
        (x, weight, bias, mask, seed, logits),
        (tokens, jitter),
        WIDTH=width,
        EXPERTS=experts,
        STRIDES=(stride, *weight.stride()),
        ROWS=config.rows,
        COLUMNS=config.columns,
        DEPTH=block_for(width, config.depth),
        num_warps=config.warps,
        num_stages=config.stages,
    )
