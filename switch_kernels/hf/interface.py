"""The `"switch_kernels"` entry in transformers' experts interface.

The model's own router chooses the experts. The weights are read where the model keeps them.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import finegrained_fp8, moe

from switch_kernels import checks
from switch_kernels.functional import combine, dispatch, expert_ffn, grouped_linear, route_choices
from switch_kernels.hf.activations import fused_name
from switch_kernels.nn.plain import is_plain_tensor
from switch_kernels.options import Activation, compute_dtype
from switch_kernels.routing import Routing

NAME = "switch_kernels"


def is_experts(module: nn.Module) -> bool:
    """Whether `use_experts_implementation` has marked this module."""
    return {"config", "has_gate", "has_bias", "is_transposed"} <= vars(module).keys()


def check_weight(name: str, weight: Tensor) -> None:
    """Raises unless the kernels can read this weight's values from its memory."""
    if weight.dtype not in checks.FLOATS or not is_plain_tensor(weight):
        raise ValueError(
            f"switch_kernels cannot run {name}: it is a {type(weight).__name__} of {weight.dtype}, "
            "and only plain 16-, 32- or 64-bit floats are accepted; quantized experts need "
            "another experts_implementation"
        )


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Each `[T, d]` token's weighted sum over its `[T, k]` chosen experts.

    Expert parallelism marks another rank's expert by an index past the last, which to
    `route_choices` is no choice.
    """
    w_in, b_in = _projection(experts, "gate_up_proj" if experts.has_gate else "up_proj")
    w_out, b_out = _projection(experts, "down_proj")
    routing = route_choices(
        top_k_index, top_k_weights, w_in.shape[0], capacity_factor=None, layout="packed"
    )
    x = _input_for(w_in, hidden_states)
    activation = _fused_activation(experts)
    if activation is not None and w_in.dtype == w_out.dtype:
        output = expert_ffn(x, routing, w_in, w_out, b_in=b_in, b_out=b_out, activation=activation)
    else:
        rows = grouped_linear(dispatch(x, routing), w_in, routing.offsets, b_in)
        rows = experts._apply_gate(rows) if experts.has_gate else experts.act_fn(rows)
        rows = grouped_linear(_input_for(w_out, rows), w_out, routing.offsets, b_out)
        if _has_norm(experts):
            rows = experts._apply_post_expert_norm(rows, _expert_of_each_row(routing))
        output = combine(rows, routing)
    return output if output.dtype == hidden_states.dtype else output.to(hidden_states.dtype)


def _projection(experts: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """An `[N, out, in]` weight and its bias. Each is read once, since an adapter may compute it."""
    weight = getattr(experts, name)
    check_weight(f"experts.{name}", weight)
    bias = getattr(experts, f"{name}_bias") if experts.has_bias else None
    return weight.mT if experts.is_transposed else weight, bias


def _input_for(weight: Tensor, x: Tensor) -> Tensor:
    """x in the dtype that `weight` is multiplied in. Some models hand 16-bit experts fp32."""
    return x if x.dtype == weight.dtype else x.to(compute_dtype(weight))


def _has_norm(experts: Any) -> bool:
    return vars(experts).get("has_post_expert_norm", False)  # transformers 5.18 has no such flag


def _fused_activation(experts: Any) -> Activation | None:
    """`expert_ffn`'s name for the activation, if that op does all that these experts do."""
    own_gate = experts.has_gate and (
        type(experts)._apply_gate is not moe._default_apply_gate or "_apply_gate" in vars(experts)
    )
    if own_gate or _has_norm(experts):
        return None
    return fused_name(experts.act_fn, gated=experts.has_gate)


def _expert_of_each_row(routing: Routing) -> Tensor:
    """`[rows]` int64 indices. Unused rows, which are zero, count as the last expert's."""
    offsets = routing.offsets
    rows = torch.arange(routing.token.shape[0], dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, rows, right=True).clamp(max=offsets.shape[0] - 1)


moe.ExpertsInterface.register(NAME, experts_forward)
# FP8 experts look names up in a table of their own. With this entry they are refused by name.
finegrained_fp8.FP8ExpertsInterface.register(NAME, experts_forward)
