"""The experts' ops: one grouped matmul, and the whole feed-forward network fused."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.checks import FLOATS, FP32, INDEX, KERNEL_FLOATS, Dtypes
from switch_kernels.ops.experts import reference
from switch_kernels.ops.op import Op, wanted
from switch_kernels.ops.records import gradients, record
from switch_kernels.ops.route.op import check_seed
from switch_kernels.options import ACTIVATIONS, count_rows
from switch_kernels.routing import check_choices_shape
from switch_kernels.runtime.buffers import Blank

_PLAN = "switch_kernels.ops.experts.plan"


class LinearInputs(NamedTuple):
    rows: Tensor
    weight: Tensor
    offsets: Tensor
    bias: Tensor | None = None


class Weights(NamedTuple):
    w_in: Tensor
    w_out: Tensor
    b_in: Tensor | None = None
    b_out: Tensor | None = None


class FfnOptions(NamedTuple):
    """`dtype` is that of the matmuls. Only if it `saves` can the op be differentiated."""

    activation: str
    dropout: float
    dtype: torch.dtype
    saves: bool
    shape: tuple[int, ...]  # the output's leading shape


_NoOptions = record("NoOptions")
_Choices = record("Choices", expert=Tensor, gate=Tensor, slot=Tensor, token=Tensor, offsets=Tensor)
_Saved = record("Saved", record("Tokens", x=Tensor), _Choices, Weights, seed=Tensor | None)
FfnOutputs = record("FfnOutputs", y=Tensor, pre_activation=Tensor)
FfnGrads = record("FfnGrads", _Saved, gradients("y"), pre_activation=Tensor)


def _check_offsets(offsets: Tensor, device: torch.device) -> int:
    checks.tensor("offsets", offsets, INDEX, device=device)
    checks.tensor("offsets", offsets, INDEX, (offsets.numel(),))
    return checks.count("num_experts (len(offsets))", offsets.shape[0], most=checks.MAX_EXPERTS)


def _check_weight(
    name: str, weight: Tensor, experts: int, inputs: int, x: Tensor, dtypes: Dtypes
) -> int:
    """The weight is `[experts, out, inputs]`. Returns out."""
    checks.tensor(name, weight, dtypes, device=x.device)
    if weight.ndim != 3 or weight.shape[0] != experts or weight.shape[2] != inputs:
        raise ValueError(f"{name} must be [{experts}, out, {inputs}], got {list(weight.shape)}")
    return checks.count(f"{name}.shape[1]", weight.shape[1])


def check_linear(inputs: Any) -> int:
    """The rows are `[R, in]`, the weight `[N, out, in]` and the bias `[N, out]`. Returns out."""
    rows = inputs.rows
    checks.rows("rows", rows, FLOATS)
    if rows.ndim != 2:
        raise ValueError(f"rows must be [rows, width], got {list(rows.shape)}")
    experts = _check_offsets(inputs.offsets, rows.device)
    outputs = _check_weight("weight", inputs.weight, experts, rows.shape[1], rows, FLOATS)
    checks.optional("bias", inputs.bias, FLOATS, (experts, outputs), rows.device)
    return outputs


def check_weights(weights: Any, x: Tensor, experts: int, activation: str, dtypes: Dtypes) -> int:
    """The weights and biases fit x, each other and the activation. Returns the output's width."""
    wide = _check_weight("w_in", weights.w_in, experts, x.shape[-1], x, dtypes)
    halves = 2 if checks.choice("activation", activation, ACTIVATIONS) == "swiglu" else 1
    if wide % halves:
        raise ValueError(f"w_in must have 2 * d_ff rows for swiglu, got {wide}")
    width = _check_weight("w_out", weights.w_out, experts, wide // halves, x, dtypes)
    checks.optional("b_in", weights.b_in, dtypes, (experts, wide), x.device)
    checks.optional("b_out", weights.b_out, dtypes, (experts, width), x.device)
    return width


def _check_ffn(inputs: Any, options: Any, experts: int) -> tuple[int, ...]:
    """Returns the output's shape."""
    width = check_weights(inputs, inputs.x, experts, options.activation, KERNEL_FLOATS)
    checks.dtype("dtype", options.dtype, KERNEL_FLOATS)
    check_seed(inputs, checks.number("dropout", options.dropout, zero=True, below=1) > 0)
    checks.leading_shape("shape", options.shape, count_rows(inputs.x))
    return *options.shape, width


def describe_ffn(inputs: Any, options: Any, experts: int, rows: int) -> dict[str, Blank]:
    """The fields of `FfnOutputs`."""
    shape, dtype = _check_ffn(inputs, options, experts), options.dtype
    if inputs.residual is not None:
        checks.tensor("residual", inputs.residual, KERNEL_FLOATS, shape, inputs.x.device)
        dtype = torch.promote_types(dtype, inputs.residual.dtype)
    saved = Blank((rows, inputs.w_in.shape[1]), options.dtype)
    return {"y": Blank(shape, dtype), **({"pre_activation": saved} if options.saves else {})}


def _check_choices(inputs: Any) -> int:
    """Returns N."""
    tokens, device = checks.rows("x", inputs.x, KERNEL_FLOATS), inputs.x.device
    shape = check_choices_shape(inputs.slot, tokens, device)
    checks.tensor("expert", inputs.expert, INDEX, shape, device)
    checks.tensor("gate", inputs.gate, FP32, shape, device)
    checks.tensor("token", inputs.token, INDEX, (inputs.slot.numel(),), device)
    return _check_offsets(inputs.offsets, device)


def describe_ffn_grads(inputs: Any, options: Any) -> dict[str, Blank]:
    """The gradients of x, the gates, the weights and the biases."""
    shape, device = _check_ffn(inputs, options, _check_choices(inputs)), inputs.x.device
    if not options.saves:
        raise RuntimeError("this program was traced without gradients, and cannot give them")
    saved = (inputs.slot.numel(), inputs.w_in.shape[1])
    checks.tensor("pre_activation", inputs.pre_activation, (options.dtype,), saved, device)
    checks.optional("grad_y", inputs.grad_y, KERNEL_FLOATS, shape, device)
    return wanted(inputs, options.needs, "x", "gate", *Weights._fields)


def ffn_flops(inputs: Any, options: Any, rows: int) -> int:
    """As if no choice were dropped, since only the GPU knows how many are."""
    first, second = (2 * rows * w.shape[1] * w.shape[2] for w in (inputs.w_in, inputs.w_out))
    if not hasattr(options, "needs"):
        return first + second
    needs = options.needs.split()
    return first * (("x" in needs) + ("w_in" in needs)) + second * (1 + ("w_out" in needs))


def _linear_flops(inputs: Any, options: Any) -> int:
    needs = {"rows", "weight"} & {*getattr(options, "needs", "rows").split()}
    return 2 * len(needs) * inputs.rows.numel() * inputs.weight.shape[1]


def _own_flops(inputs: Any, options: Any) -> int:
    return ffn_flops(inputs, options, inputs.slot.numel())


class GroupedLinearBackward(Op):
    name, planner = "grouped_linear_backward", f"{_PLAN}:grouped_linear_backward"
    Inputs, Options = record("Inputs", LinearInputs, grad_out=Tensor), record("Options", needs=str)
    Outputs = gradients("rows", "weight", "bias")
    reference, flops = reference.fill_linear_grads, _linear_flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        rows, shape = inputs.rows, (*inputs.rows.shape[:1], check_linear(inputs))
        checks.tensor("grad_out", inputs.grad_out, (rows.dtype,), shape, rows.device)
        return wanted(inputs, options.needs, "rows", "weight", "bias")


class GroupedLinear(Op):
    """The weight is rounded to the rows' dtype."""

    name, planner = "grouped_linear", f"{_PLAN}:grouped_linear"
    Inputs, Options, Outputs = LinearInputs, _NoOptions, record("Outputs", out=Tensor)
    backward, reference, flops = GroupedLinearBackward(), reference.fill_linear, _linear_flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        outputs = check_linear(inputs)
        return {"out": Blank((inputs.rows.shape[0], outputs), inputs.rows.dtype)}


class ExpertFfnBackward(Op):
    name, planner = "expert_ffn_backward", f"{_PLAN}:expert_ffn_backward"
    Inputs, Options = FfnGrads, record("Options", FfnOptions, needs=str)
    Outputs, flops = gradients("x", "gate", *Weights._fields), _own_flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        checks.tensor("grad_y", inputs.grad_y, KERNEL_FLOATS)
        return describe_ffn_grads(inputs, options)


class ExpertFfn(Op):
    name, planner = "expert_ffn", f"{_PLAN}:expert_ffn"
    Inputs, Options, Outputs = (
        record("Inputs", _Saved, residual=Tensor | None),
        FfnOptions,
        FfnOutputs,
    )
    backward, flops = ExpertFfnBackward(), _own_flops
    added, internal = {"residual": "y"}, ("pre_activation",)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        return describe_ffn(inputs, options, _check_choices(inputs), inputs.slot.numel())


grouped_linear, expert_ffn = GroupedLinear(), ExpertFfn()
