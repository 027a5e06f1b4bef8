"""The op of a whole plain layer."""

from typing import Any

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.checks import FP32, KERNEL_FLOATS
from switch_kernels.ops.experts.op import (
    FfnGrads,
    FfnOptions,
    FfnOutputs,
    Weights,
    describe_ffn,
    describe_ffn_grads,
    ffn_flops,
)
from switch_kernels.ops.op import Op
from switch_kernels.ops.records import gradients, record
from switch_kernels.ops.route.op import (
    Routed,
    RouteInputs,
    RouterGrads,
    check_router,
    check_seed,
    describe_router_grads,
    describe_routing,
    router_flops,
)
from switch_kernels.options import Options, count_rows
from switch_kernels.runtime.buffers import Blank

_PLAN = "switch_kernels.ops.layer.plan"
_LayerOptions = record(
    "LayerOptions", Options, FfnOptions, masked=bool, aux_loss_weight=float, z_loss_weight=float
)


def _flops(inputs: Any, options: Any) -> int:
    skipped = hasattr(options, "needs") and inputs.grad_y is None
    experts = 0 if skipped else ffn_flops(inputs, options, count_rows(inputs.x) * options.top_k)
    return router_flops(inputs, options) + experts


class SwitchLayerBackward(Op):
    name, planner = "switch_layer_backward", f"{_PLAN}:switch_layer_backward"
    Inputs = record("Inputs", RouterGrads, FfnGrads, gradients("loss"))
    Options = record("Options", _LayerOptions, needs=str)
    Outputs, flops = gradients("x", "weight", "bias", *Weights._fields), _flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        router, experts = (
            describe_router_grads(inputs, options),
            describe_ffn_grads(inputs, options),
        )
        checks.optional("grad_loss", inputs.grad_loss, FP32, (), inputs.x.device)
        return router if inputs.grad_y is None else router | experts


class SwitchLayer(Op):
    """`route`, `expert_ffn` and the weighted sum of the losses. x's gradient is written once."""

    name, planner = "switch_layer", f"{_PLAN}:switch_layer"
    Inputs, Options = record("Inputs", RouteInputs, Weights, residual=Tensor | None), _LayerOptions
    Outputs = record("Outputs", Routed, FfnOutputs, loss=Tensor)
    backward, flops = SwitchLayerBackward(), _flops
    added, internal = {"residual": "y"}, ("pre_activation",)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        checks.choice("layout", options.layout, ("packed",))
        experts = check_router(inputs, KERNEL_FLOATS)
        blanks = describe_routing(inputs, options, experts)
        check_seed(inputs, options.jitter > 0)
        blanks |= describe_ffn(inputs, options, experts, blanks["token"].shape[0])
        return blanks | {"loss": Blank((), torch.float32)}


switch_layer = SwitchLayer()
