"""The router's parameters, and the logits that calling it gives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from switch_kernels.nn.initialisation import init_weight
from switch_kernels.ops.route.reference import router_logits


class Router(nn.Module):
    """An `[N, d_model]` weight, an optional bias, and an optional fp32 bias on the choice alone."""

    choice_bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        *,
        bias: bool = False,
        balance_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(num_experts)) if bias else None
        choice_bias = self.weight.new_empty(num_experts, dtype=torch.float32)
        self.register_buffer("choice_bias", choice_bias if balance_bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws a new weight and zeroes the biases."""
        init_weight(self.weight)
        for bias in (self.bias, self.choice_bias):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, x: Tensor) -> Tensor:
        """The fp32 logits of `[..., d_model]` tokens, whatever autocast and the TF32 flags say."""
        return router_logits(x, self.weight, self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Router":
        """In 16 bits the choice bias would lose `rebalance`'s small steps, so it is only moved."""
        before = self.choice_bias
        super()._apply(fn, *args, **kwargs)
        after = self.choice_bias
        if before is not None and after is not None and after.dtype is not before.dtype:
            self.choice_bias = before.to(after.device)
        return self

    def extra_repr(self) -> str:
        experts, d_model = self.weight.shape
        return f"d_model={d_model}, num_experts={experts}, bias={self.bias is not None}"
