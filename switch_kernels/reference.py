"""The public functions in plain PyTorch, for any device, with autograd's own gradients."""

from typing import Any

from torch import Tensor

from switch_kernels.interface import Interface
from switch_kernels.ops.experts import reference as experts
from switch_kernels.ops.experts.op import LinearInputs, Weights
from switch_kernels.ops.route import reference as router
from switch_kernels.ops.route.op import GivenChoices, LogitsInputs, RouteInputs
from switch_kernels.ops.rows import reference as rows
from switch_kernels.options import Options, expert_capacity
from switch_kernels.routing import Routing

__all__ = [
    "combine",
    "dispatch",
    "expert_capacity",
    "expert_ffn",
    "grouped_linear",
    "route",
    "route_and_dispatch",
    "route_choices",
    "route_logits",
]


class Reference(Interface):
    """Hands each function to the reference that lies beside its op."""

    def _route(self, inputs: RouteInputs, options: Options, dispatch: bool) -> Any:
        return router.route(inputs, options)

    def _route_logits(self, inputs: LogitsInputs, options: Options) -> Any:
        return router.route_logits(inputs, options)

    def _route_choices(self, inputs: GivenChoices, experts: int, options: Options) -> Any:
        return router.route_choices(inputs, experts, options)

    def _dispatch(self, x: Tensor, routing: Routing) -> Tensor:
        return rows.dispatch(x, routing)

    def _combine(self, expert_out: Tensor, routing: Routing, residual: Tensor | None) -> Tensor:
        return rows.combine(expert_out, routing, residual)

    def _linear(self, inputs: LinearInputs) -> Tensor:
        return experts.grouped_linear(*inputs)

    def _ffn(
        self,
        x: Tensor,
        routing: Routing,
        weights: Weights,
        residual: Tensor | None,
        activation: str,
        dropout: float,
    ) -> Tensor:
        linear, buffer = self.grouped_linear, self._dispatch(x, routing)
        out = experts.feed_forward(linear, buffer, routing.offsets, weights, activation, dropout)
        return self._combine(out, routing, residual)


_reference = Reference()
route = _reference.route
route_logits = _reference.route_logits
route_choices = _reference.route_choices
route_and_dispatch = _reference.route_and_dispatch
dispatch = _reference.dispatch
combine = _reference.combine
grouped_linear = _reference.grouped_linear
expert_ffn = _reference.expert_ffn
