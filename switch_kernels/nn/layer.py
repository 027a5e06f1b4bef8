"""The Switch layer as an `nn.Module`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from switch_kernels import checks
from switch_kernels.functional import combine, dispatch_with_jitter
from switch_kernels.nn.experts import Activation, Experts
from switch_kernels.nn.initialisation import init_weight
from switch_kernels.routing import Priority, Routing


class SwitchOutput(NamedTuple):
    """The layer's output, its weighted auxiliary loss and its routing."""

    output: Tensor
    loss: Tensor
    routing: Routing


class Router(nn.Module):
    """Holds the router's `[N, d_model]` weight and its optional bias."""

    def __init__(
        self,
        d_model: int,
        num_experts: int,
        bias: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(num_experts, d_model, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(num_experts)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws a new weight and zeroes the bias."""
        init_weight(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        experts, d_model = self.weight.shape
        return f"d_model={d_model}, num_experts={experts}, bias={self.bias is not None}"


class SwitchLayer(nn.Module):
    """Sends each token through one of `num_experts` feed-forward networks.

    Args:
        d_model: The tokens' width.
        d_ff: The built-in experts' hidden width.
        num_experts: At most 4096.
        capacity_factor: Sets the capacity in training. `None` drops nothing.
        eval_capacity_factor: Sets the capacity in eval mode. `None` drops nothing.
        capacity: The capacity in training. Wins over `capacity_factor`.
        group_size: A capacity applies to each run of this many tokens.
        priority: Who gets a slot first; see `route`.
        aux_loss_weight: The load-balancing loss's weight in `loss`.
        z_loss_weight: The z-loss's weight in `loss`.
        jitter: In training, the router's input is multiplied by U(1 - jitter, 1 + jitter).
        router_bias: Whether the router has a bias.
        activation: The built-in experts' activation.
        dropout: Dropout on the built-in experts' hidden units.
        experts: Replaces the built-in experts. Called as `experts(rows, offsets)`.
    """

    def __init__(
        self,
        d_model: int,
        d_ff: int,
        num_experts: int,
        *,
        capacity_factor: float | None = 1.25,
        eval_capacity_factor: float | None = None,
        capacity: int | None = None,
        group_size: int | None = None,
        priority: Priority = "position",
        aux_loss_weight: float = 1e-2,
        z_loss_weight: float = 0.0,
        jitter: float = 0.0,
        router_bias: bool = False,
        activation: Activation = "relu",
        dropout: float = 0.0,
        experts: nn.Module | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.count("d_model", d_model)
        checks.count("num_experts", num_experts, most=checks.MAX_EXPERTS)
        for name, value, check in (
            ("capacity_factor", capacity_factor, checks.number),
            ("eval_capacity_factor", eval_capacity_factor, checks.number),
            ("capacity", capacity, checks.count),
            ("group_size", group_size, checks.count),
        ):
            if value is not None:
                check(name, value)
        checks.choice("priority", priority, ("position", "gate"))
        checks.number("aux_loss_weight", aux_loss_weight, zero=True)
        checks.number("z_loss_weight", z_loss_weight, zero=True)
        checks.number("jitter", jitter, zero=True, below=1)
        if dtype is not None:
            checks.dtype("dtype", dtype, checks.FLOATS)
        if experts is None:
            experts = Experts(
                d_model,
                d_ff,
                num_experts,
                activation=activation,
                dropout=dropout,
                device=device,
                dtype=dtype,
            )
        elif not isinstance(experts, nn.Module):
            raise TypeError(f"experts must be an nn.Module, got {type(experts).__name__}")
        elif activation != "relu" or dropout:
            raise ValueError(
                f"activation={activation!r} and dropout={dropout} configure the built-in experts; "
                "leave them at their defaults when passing experts"
            )
        self.d_model = d_model
        self.num_experts = num_experts
        self.capacity_factor = capacity_factor
        self.eval_capacity_factor = eval_capacity_factor
        self.capacity = capacity
        self.group_size = group_size
        self.priority = priority
        self.aux_loss_weight = aux_loss_weight
        self.z_loss_weight = z_loss_weight
        self.jitter = jitter
        self.router = Router(d_model, num_experts, router_bias, device, dtype)
        self.experts = experts

    def reset_parameters(self) -> None:
        """Draws new weights, for custom experts through their own `reset_parameters` methods."""
        _reset_children(self)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, residual: Tensor | None = None
    ) -> SwitchOutput:
        """Routes `[..., d_model]` tokens. `mask` is true for real ones; `residual` is added."""
        checks.rows("x", x, checks.FLOATS)
        checks.width("x", x, self.d_model)
        return self._switch(x, mask, residual)

    def _switch(self, x: Tensor, mask: Tensor | None, residual: Tensor | None) -> SwitchOutput:
        options = {"mask": mask, "layout": "packed", **self._capacity_options()}
        rows, routing = self._dispatch(x, self.router.weight, self.router.bias, **options)
        output = combine(self.experts(rows, routing.offsets), routing, residual)
        return SwitchOutput(output, self._loss(routing.aux_loss, routing.z_loss), routing)

    def _capacity_options(self) -> dict[str, Any]:
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        capacity = self.capacity if self.training else None
        if factor is None and capacity is None:
            return {"capacity_factor": None}  # groups and priority only decide who is dropped
        return {
            "capacity_factor": factor,
            "capacity": capacity,
            "group_size": self.group_size,
            "priority": self.priority,
        }

    def _dispatch(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
    ) -> tuple[Tensor, Routing]:
        jitter = self.jitter if self.training else 0.0
        return dispatch_with_jitter(x, weight, bias, jitter, **options)

    def _loss(self, aux_loss: Tensor, z_loss: Tensor) -> Tensor:
        loss = self.aux_loss_weight * aux_loss
        return loss.add(z_loss, alpha=self.z_loss_weight) if self.z_loss_weight else loss

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._capacity_options().items())


def _reset_children(module: nn.Module) -> None:
    """Children first, so that a module's own initialisation has the last word."""
    for child in module.children():
        _reset_children(child)
        reset = getattr(child, "reset_parameters", None)
        if reset is not None:
            reset()
