"""The ops that move rows: dispatch and combine."""

from typing import Any

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.checks import FP32, INDEX, KERNEL_FLOATS
from switch_kernels.ops.op import Op
from switch_kernels.ops.records import gradients, record
from switch_kernels.routing import check_choices_shape
from switch_kernels.runtime.buffers import Blank

_PLAN = "switch_kernels.ops.rows.plan"
_Dtypes = record("Dtypes", dtype=torch.dtype, x_dtype=torch.dtype)  # the buffer's, and x's
_Shape = record("Shape", shape=tuple[int, ...])  # the tokens' leading shape
_Combined = record("Combined", expert_out=Tensor, gate=Tensor, slot=Tensor, token=Tensor)


class DispatchBackward(Op):
    name, planner = "dispatch_backward", f"{_PLAN}:dispatch_backward"
    Inputs, Outputs = record("Inputs", grad_buffer=Tensor, slot=Tensor), gradients("x")
    Options = record("Options", _Dtypes, needs=str)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        grad, slot = inputs
        checks.rows("grad_buffer", grad, KERNEL_FLOATS)
        tokens = check_choices_shape(slot, None, grad.device)[0]
        checks.dtype("x_dtype", options.x_dtype, KERNEL_FLOATS)
        return {"grad_x": Blank((tokens, grad.shape[-1]), options.x_dtype)}


class Dispatch(Op):
    name, planner = "dispatch", f"{_PLAN}:dispatch"
    Inputs, Options = record("Inputs", x=Tensor, token=Tensor, slot=Tensor), _Dtypes
    Outputs, backward = record("Outputs", buffer=Tensor), DispatchBackward()

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        x, token, slot = inputs
        check_choices_shape(slot, checks.rows("x", x, KERNEL_FLOATS), x.device)
        checks.tensor("token", token, INDEX, device=x.device)
        checks.count("token.numel()", token.numel(), 0, checks.MAX_ROWS)
        checks.dtype("dtype", options.dtype, KERNEL_FLOATS)
        return {"buffer": Blank((*token.shape, x.shape[-1]), options.dtype)}


def _combined_shape(inputs: Any, options: Any) -> tuple[int, ...]:
    expert_out, device = inputs.expert_out, inputs.expert_out.device
    rows = checks.rows("expert_out", expert_out, KERNEL_FLOATS)
    choices = check_choices_shape(inputs.slot, None, device)
    checks.leading_shape("shape", options.shape, choices[0])
    checks.tensor("gate", inputs.gate, FP32, choices, device)
    checks.tensor("token", inputs.token, INDEX, device=device)
    if inputs.token.numel() != rows:
        raise ValueError(f"token must have {rows} entries, one per row, got {inputs.token.numel()}")
    return *options.shape, expert_out.shape[-1]


class CombineBackward(Op):
    name, planner = "combine_backward", f"{_PLAN}:combine_backward"
    Inputs, Outputs = record("Inputs", _Combined, grad_y=Tensor), gradients("expert_out", "gate")
    Options = record("Options", _Shape, needs=str)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        out, shape = inputs.expert_out, _combined_shape(inputs, options)
        checks.tensor("grad_y", inputs.grad_y, (out.dtype, torch.float32), shape, out.device)
        grad_gate = Blank(inputs.gate.shape, torch.float32)
        return {"grad_expert_out": Blank(out.shape, out.dtype), "grad_gate": grad_gate}


class Combine(Op):
    name, planner = "combine", f"{_PLAN}:combine"
    Inputs, Options = record("Inputs", _Combined, residual=Tensor | None), _Shape
    Outputs, backward = record("Outputs", y=Tensor), CombineBackward()
    added = {"residual": "y"}  # noqa: RUF012

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        shape, dtype = _combined_shape(inputs, options), inputs.expert_out.dtype
        if inputs.residual is not None:
            checks.tensor("residual", inputs.residual, KERNEL_FLOATS, shape, inputs.gate.device)
            dtype = torch.promote_types(dtype, inputs.residual.dtype)
        return {"y": Blank(shape, dtype)}


dispatch, combine = Dispatch(), Combine()
