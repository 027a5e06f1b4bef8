"""The built-in feed-forward experts."""

import torch
from torch import Tensor, nn

from switch_kernels import checks
from switch_kernels.functional import grouped_linear
from switch_kernels.nn.initialisation import init_weight
from switch_kernels.ops.experts.reference import feed_forward
from switch_kernels.options import ACTIVATIONS, Activation


class Experts(nn.Module):
    """N feed-forward networks, each applied to its own run of rows.

    `w_in` is `[N, d_ff, d_model]` and `w_out` is `[N, d_model, d_ff]`. With swiglu, `w_in` has
    `2 * d_ff` rows, and the first half goes through SiLU. With `bias`, `b_in` and `b_out` have a
    row for each expert.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        *,
        activation: Activation = "relu",
        dropout: float = 0.0,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.count("d_ff", d_ff)
        checks.choice("activation", activation, ACTIVATIONS)
        checks.number("dropout", dropout, zero=True, below=1)
        self.activation = activation
        self.dropout = dropout
        like = torch.empty(0, device=device, dtype=dtype)
        hidden = 2 * d_ff if activation == "swiglu" else d_ff
        self.w_in = nn.Parameter(like.new_empty(num_experts, hidden, d_model))
        self.w_out = nn.Parameter(like.new_empty(num_experts, d_model, d_ff))
        self.b_in = nn.Parameter(like.new_empty(num_experts, hidden)) if bias else None
        self.b_out = nn.Parameter(like.new_empty(num_experts, d_model)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new weights and zeroes the biases."""
        init_weight(self.w_in)
        init_weight(self.w_out)
        for bias in (self.b_in, self.b_out):
            if bias is not None:
                nn.init.zeros_(bias)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """`[R, d_model]` rows sorted by expert; `offsets` says where each expert's rows end."""
        dropout = self.dropout if self.training else 0.0
        return feed_forward(grouped_linear, rows, offsets, self, self.activation, dropout)

    def extra_repr(self) -> str:
        return f"d_ff={self.w_out.shape[2]}, activation={self.activation}, dropout={self.dropout}"
