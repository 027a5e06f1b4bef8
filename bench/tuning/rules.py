"""A typical call for each rule of the launch table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.cases import BF16, FP16, FP32
from switch_kernels import ops
from switch_kernels.checks import MAX_ROWS
from switch_kernels.kernels.tuning import Rule


def typical_sizes(rule: Rule) -> tuple[int, int]:
    """Experts and tokens that the rule serves. For the grouped kernels, tokens per expert."""
    if rule.kernel.startswith("grouped"):
        return 16, 1024 if rule.max_tokens == MAX_ROWS else rule.max_tokens // 2
    experts = min(rule.max_experts, 2048)
    if rule.max_tokens == MAX_ROWS:
        return experts, 65536 if experts == 128 else 16384
    return experts, rule.max_tokens if rule.max_tokens <= 128 else rule.max_tokens // 2


def typical_call(
    rule: Rule,
    new: Callable[..., Tensor],
    device: torch.device,
    width: int = 1024,
    jitter: float = 0.0,
) -> Callable[[], Any]:
    """Runs the op that reads the rule, on tensors from `new`, such as `torch.randn`."""
    experts, tokens = typical_sizes(rule)
    grouped = rule.kernel.startswith("grouped")
    dtype = FP32 if rule.split else FP16 if grouped else BF16  # torch takes the bf16 grouped ones
    if grouped:
        offsets = torch.arange(1, experts + 1, dtype=torch.int32, device=device) * tokens
        rows = new(experts * tokens, width, dtype=dtype, device=device)
        if rule.kernel == "grouped_outer":
            other = new(experts * tokens, 4 * width, dtype=dtype, device=device)
            return lambda: ops.grouped_outer(other, rows, offsets)
        weights = new(experts, 4 * width, width, dtype=dtype, device=device)
        return lambda: ops.grouped_matmul(rows, weights, offsets)

    noise = (torch.zeros((), dtype=torch.int32, device=device) if jitter else None, jitter)
    options = (None, None, max(1, tokens // experts), 1, False, False)
    if rule.kernel == "route_logits":
        logits = new(tokens, experts, dtype=FP32, device=device)
        return lambda: ops.route(logits, None, *options, None, 0.0)[1]
    x, weight = (new(n, width, dtype=dtype, device=device) for n in (tokens, experts))
    if rule.kernel in ("route", "logits"):
        return lambda: ops.route(x, weight, *options, *noise)[4]

    logits, grad = (
        new(tokens, experts, dtype=FP32, device=device),
        new(*x.shape, dtype=dtype, device=device),
    )
    slot = torch.randperm(tokens, dtype=torch.int32, device=device)
    counts = slot.new_full((experts,), tokens // experts)
    grad_gate, grad_aux_loss = new(tokens, device=device), new((), device=device)
    routing = (logits, slot % experts, counts, grad_gate, None, None, grad_aux_loss, None)
    need_x = rule.kernel == "input_grad"
    args = (x, weight, slot, grad, *noise, False, need_x, not need_x, *routing)
    return lambda: ops.route_backward(*args)[1 if need_x else 2]
