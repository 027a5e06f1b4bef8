"""Builds a layer whose experts are all copies of one dense MLP."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from switch_kernels import checks
from switch_kernels.ops.experts.op import Weights

Layer = TypeVar("Layer", bound=Any)


@torch.no_grad()
def upcycle(
    kind: Callable[..., Layer], dense: Weights, num_experts: int, options: dict[str, Any]
) -> Layer:
    """`kind(..., **options)` with a new router, and with `dense` in every expert."""
    _check(dense, options)
    d_model, d_ff = dense.w_out.shape
    defaults = {
        "normalize": True,  # the gates sum to 1
        "capacity_factor": None,
        "expert_bias": dense.b_in is not None or dense.b_out is not None,
        "dtype": dense.w_in.dtype,
    }
    # Drawing the experts' weights would take far longer than copying over them.
    layer = kind(d_model, d_ff, num_experts, **{**defaults, **options, "device": "meta"})
    device = options.get("device")
    layer.to_empty(device=dense.w_in.device if device is None else device)
    layer.router.reset_parameters()
    for name, parameter in layer.experts.named_parameters():
        source = getattr(dense, name)
        if source is None:
            parameter.zero_()
        else:
            parameter.copy_(source)
    return layer


def _check(dense: Weights, options: dict[str, Any]) -> None:
    if options.get("experts") is not None:
        raise ValueError("from_dense fills the built-in experts, so experts must be None")
    for name, weight in ("w_in", dense.w_in), ("w_out", dense.w_out):
        checks.tensor(name, weight, checks.FLOATS)
        if weight.ndim != 2:
            raise ValueError(f"{name} must be [out, in], got {list(weight.shape)}")
    d_model, d_ff = dense.w_out.shape
    activation = options.get("activation", "relu")
    hidden = 2 * d_ff if activation == "swiglu" else d_ff
    if dense.w_in.shape != (hidden, d_model):
        raise ValueError(
            f"w_in must be {[hidden, d_model]} for w_out of {[d_model, d_ff]} and activation="
            f"{activation!r}, got {list(dense.w_in.shape)}. Weights are [out, in], as in "
            "nn.Linear; for activation='swiglu', w_in is torch.cat([gate, up])"
        )
    for name, bias, size in ("b_in", dense.b_in, hidden), ("b_out", dense.b_out, d_model):
        if bias is not None:
            checks.tensor(name, bias, checks.FLOATS, (size,))
            if not options.get("expert_bias", True):
                raise ValueError(f"{name} was given, so expert_bias must not be False")
