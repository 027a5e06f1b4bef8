"""The built-in feed-forward experts."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from switch_kernels import checks
from switch_kernels.functional import grouped_linear
from switch_kernels.nn.initialisation import init_weight

Activation = Literal["relu", "gelu", "swiglu"]


def _swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "swiglu": _swiglu,
}


class Experts(nn.Module):
    """N feed-forward networks without biases, each applied to its own run of rows.

    `w_in` is `[N, d_ff, d_model]` and `w_out` is `[N, d_model, d_ff]`. With swiglu, `w_in` has
    `2 * d_ff` rows, and the first half goes through SiLU.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        *,
        activation: Activation = "relu",
        dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.count("d_ff", d_ff)
        checks.choice("activation", activation, tuple(_ACTIVATIONS))
        checks.number("dropout", dropout, zero=True, below=1)
        self.activation = activation
        self.dropout = dropout
        like = torch.empty(0, device=device, dtype=dtype)
        hidden = 2 * d_ff if activation == "swiglu" else d_ff
        self.w_in = nn.Parameter(like.new_empty(num_experts, hidden, d_model))
        self.w_out = nn.Parameter(like.new_empty(num_experts, d_model, d_ff))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights."""
        init_weight(self.w_in)
        init_weight(self.w_out)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """`[R, d_model]` rows sorted by expert; `offsets` says where each expert's rows end."""
        hidden = _ACTIVATIONS[self.activation](grouped_linear(rows, self.w_in, offsets))
        if self.training and self.dropout:
            hidden = F.dropout(hidden, self.dropout)
        return grouped_linear(hidden, self.w_out, offsets)

    def extra_repr(self) -> str:
        return f"d_ff={self.w_out.shape[2]}, activation={self.activation}, dropout={self.dropout}"
