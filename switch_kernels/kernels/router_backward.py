"""Launches the router's backward pass."""

from typing import Any

import torch
from torch import Tensor

from switch_kernels.kernels import tuning
from switch_kernels.kernels.launch import Launcher, block_for, cdiv
from switch_kernels.kernels.logits_grad import input_grad_kernel, logits_grad_kernel
from switch_kernels.kernels.outer import router_weight_grad
from switch_kernels.kernels.router import LOGITS_PER_STEP, MAX_FUSED_EXPERTS
from switch_kernels.kernels.strides import as_rows, dense


def logits_backward(launcher: Launcher, out: Tensor, *args: Any) -> None:
    """Fills the logits' gradient, from the first eight tensors of `logits_grad_kernel`."""
    tokens, experts = out.shape
    depth = block_for(experts)
    rows = min(32, LOGITS_PER_STEP // depth)
    launcher.triton(
        logits_grad_kernel,
        cdiv(tokens, rows),
        (*map(dense, args[:8]), out, *[None] * 5),
        (tokens, 0, 1, 0.0),
        EXPERTS=experts,
        ROWS=rows,
        DEPTH=depth,
        WIDTH=0,
        STRIDES=0,
        COLUMNS=0,
        STAGES=1,
        num_warps=8 if depth > 64 else 4,
    )


def route_backward(
    launcher: Launcher,
    out: tuple[Tensor, Tensor, Tensor],
    x: Tensor,
    weight: Tensor,
    slot: Tensor,
    grad_buffer: Tensor | None,
    seed: Tensor | None,
    jitter: float,
    masked: bool,
    need_x: bool,
    need_weight: bool,
    *routing: Tensor | None,
) -> None:
    """Fills the gradients of the logits, x and the weight. `routing` is as for the logits alone."""
    grad_logits, grad_x, grad_weight = out
    if not need_x or weight.shape[0] > MAX_FUSED_EXPERTS:
        logits_backward(launcher, grad_logits, *routing)
    if need_x:
        slot = slot.contiguous()
        _input_grad(launcher, grad_x, grad_logits, weight, slot, grad_buffer, seed, jitter, routing)
    if need_weight:
        expert = dense(routing[1]) if masked else None
        router_weight_grad(launcher, grad_weight, grad_logits, x, expert, seed, jitter)


def _input_grad(
    launcher: Launcher,
    grad_x: Tensor,
    grad_logits: Tensor,
    weight: Tensor,
    slot: Tensor,
    grad_buffer: Tensor | None,
    seed: Tensor | None,
    jitter: float,
    routing: tuple[Tensor | None, ...],
) -> None:
    """Fills x's gradient, and with few experts the logits' gradient in the same launch."""
    (tokens, experts), width = grad_logits.shape, weight.shape[1]
    buffer, buffer_rows, stride = (None, 0, 0) if grad_buffer is None else as_rows(grad_buffer)
    split = grad_logits.dtype is torch.float32
    config = tuning.config("input_grad", split, experts, tokens)
    columns = block_for(width, config.columns)
    tiles, blocks = cdiv(tokens, config.rows), cdiv(width, columns)
    if experts > MAX_FUSED_EXPERTS:
        launcher.triton(
            input_grad_kernel,
            tiles * blocks,
            (grad_logits, weight, slot, buffer, seed, grad_x),
            (tokens, buffer_rows, jitter),
            EXPERTS=experts,
            WIDTH=width,
            BUFFER_STRIDE=stride,
            STRIDES=(experts, weight.stride(1), weight.stride(0)),
            ROWS=config.rows,
            COLUMNS=columns,
            DEPTH=config.depth,
            num_warps=config.warps,
            num_stages=config.stages,
        )
        return
    # With few tokens, several programs share a tile, and each computes its small softmax anew.
    wanted = config.waves * launcher.limits.multiprocessors
    parts = min(blocks, max(1, wanted // max(1, tiles)))
    parts = cdiv(blocks, cdiv(blocks, parts))  # as few as take the same number of steps
    launcher.triton(
        logits_grad_kernel,
        tiles * parts,
        (*map(dense, routing), grad_logits, weight, slot, buffer, seed, grad_x),
        (tokens, buffer_rows, parts, jitter),
        EXPERTS=experts,
        ROWS=config.rows,
        DEPTH=block_for(experts),
        WIDTH=width,
        STRIDES=(stride, *weight.stride()),
        COLUMNS=columns,
        STAGES=config.stages,
        num_warps=config.warps,
        num_stages=config.stages,
    )
