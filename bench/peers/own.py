"""The package: its routing step and that of its reference, and its layer fused and composed."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

import switch_kernels as sk
from bench.cases import Case
from bench.data import Weights
from bench.peers.base import Contender, Routed
from bench.peers.layer import ACTIVATE, LayerContender


class Kernels(Contender):
    api: Any = sk

    def _options(self) -> dict[str, Any]:
        return {"capacity_factor": self.factor, "layout": "padded" if self.factor else "packed"}

    def route(self, x: Tensor, weight: Tensor) -> Routed:
        routing = self.api.route(x, weight, **self._options())
        return Routed(routing.gate, routing.aux_loss, routing)

    def dispatch(self, x: Tensor, plan: Any) -> Tensor:
        return self.api.dispatch(x, plan)

    def combine(self, expert_out: Tensor, gate: Tensor, plan: Any) -> Tensor:
        routing = plan if gate is plan.gate else dataclasses.replace(plan, gate=gate)
        return self.api.combine(expert_out, routing)

    def route_and_dispatch(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Routed]:
        buffer, routing = self.api.route_and_dispatch(x, weight, **self._options())
        return buffer, Routed(routing.gate, routing.aux_loss, routing)


class Reference(Kernels):
    api = sk.reference


class FusedLayer(LayerContender):
    """`SwitchLayer`. It has no capacity, so that it never does less work than a peer."""

    def __init__(self, case: Case, weights: Weights, busiest: int, **options: Any) -> None:
        super().__init__(case, weights, busiest)
        options = {"capacity_factor": None, "activation": case.activation, **options}
        layer: Any = sk.SwitchLayer(
            case.width, case.d_ff or 0, case.experts, device="meta", top_k=case.top_k, **options
        )
        layer.router.weight, layer.experts.w_in, layer.experts.w_out = weights
        self.layer = layer.train(case.training)

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.layer(x)[:2]


class ComposedLayer(LayerContender):
    """The same layer from the public functions, with PyTorch's activation between the matmuls."""

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        router, w_in, w_out = self.weights
        rows, routing = sk.route_and_dispatch(
            x, router, capacity_factor=None, layout="packed", top_k=self.case.top_k
        )
        hidden = ACTIVATE[self.case.activation](sk.grouped_linear(rows, w_in, routing.offsets))
        out = sk.grouped_linear(hidden, w_out, routing.offsets)
        return sk.combine(out, routing), routing.aux_loss
