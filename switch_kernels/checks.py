"""Argument checks. Each error gives the argument, its value and what is accepted."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from switch_kernels.routing import Routing

MAX_EXPERTS = 4096
MAX_ROWS = 2**31 - 1

KERNEL_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)
INDEX = (torch.int32,)
_INTEGERS: tuple[Any, ...] = (int, torch.SymInt, Integral)
_MASKS = (torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Dtypes = tuple[torch.dtype, ...]


def count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    """`value` is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, _INTEGERS):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least or (most is not None and value > most):
        accepted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {accepted}, got {value}")


def number(name: str, value: object, *, zero: bool = False, below: float = math.inf) -> None:
    """`value` is a number above 0 (or 0 itself, if `zero`) and below `below`."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if value < 0 or not value < below or (value == 0 and not zero):
        raise ValueError(f"{name} must be in {'[' if zero else '('}0, {below}), got {value}")


def choice(name: str, value: object, accepted: tuple[str, ...]) -> None:
    """`value` is one of `accepted`."""
    if value not in accepted:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}")


def dtype(name: str, value: torch.dtype, accepted: Dtypes) -> None:
    """`value` is one of the `accepted` dtypes."""
    if value not in accepted:
        raise TypeError(f"{name} must be one of {', '.join(map(str, accepted))}, got {value}")


def tensor(
    name: str,
    value: Tensor,
    dtypes: Dtypes,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
) -> None:
    """`value` is a dense tensor of one of `dtypes`, with this shape and device where given."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        dtype(f"{name}'s dtype", value.dtype, dtypes)
    if value.layout is not torch.strided or value.is_nested:
        found = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {found}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device}, but must be on {device} with the rest")


def rows(name: str, value: Tensor, dtypes: Dtypes, device: torch.device | None = None) -> int:
    """`value` is `[..., width]` with fewer than 2^31 rows. Returns the row count."""
    tensor(name, value, dtypes, device=device)
    shape = value.shape
    if not shape or shape[-1] < 1:
        raise ValueError(f"{name} must be [..., width] with a width above 0, got {list(shape)}")
    total = value.numel() // shape[-1]
    if total > MAX_ROWS:
        raise ValueError(f"{name} has {total} rows; at most {MAX_ROWS} are accepted")
    return total


def width(name: str, value: Tensor, accepted: int) -> None:
    """`value` is `[..., accepted]`."""
    if value.shape[-1] != accepted:
        raise ValueError(f"{name} must be [..., {accepted}], got {list(value.shape)}")


def router(x: Tensor, weight: Tensor, bias: Tensor | None, dtypes: Dtypes = FLOATS) -> int:
    """x is `[..., d]`, weight `[N, d]` and bias `[N]`. Returns N."""
    rows("x", x, dtypes)
    tensor("weight", weight, dtypes, device=x.device)
    shape, d = weight.shape, x.shape[-1]
    if len(shape) != 2 or shape[1] != d:
        raise ValueError(
            f"weight must be [num_experts, {d}] to match x, got {list(shape)}; "
            "pass a [d, num_experts] matrix as weight.T"
        )
    count("num_experts (weight.shape[0])", shape[0], most=MAX_EXPERTS)
    if bias is not None:
        tensor("bias", bias, dtypes, shape[:1], x.device)
    return shape[0]


def logits(value: Tensor, dtypes: Dtypes = FLOATS) -> int:
    """`value` is `[..., N]`. Returns N."""
    rows("logits", value, dtypes)
    count("num_experts (logits.shape[-1])", value.shape[-1], most=MAX_EXPERTS)
    return value.shape[-1]


def mask(value: Tensor | None, x: Tensor) -> None:
    """`value` is absent, or bool or integer with x's leading shape."""
    if value is None:
        return
    if isinstance(value, Tensor) and value.is_floating_point():
        raise TypeError(
            f"mask has dtype {value.dtype}; pass bool or integer, true for a real token "
            "(an additive floating-point mask means the opposite)"
        )
    tensor("mask", value, _MASKS, x.shape[:-1], x.device)


def padded_rows(num_experts: int, groups: int, capacity: int) -> None:
    """The padded buffer has fewer than 2^31 rows."""
    if num_experts * groups * capacity > MAX_ROWS:
        raise ValueError(
            f"capacity {capacity} for {num_experts} experts and {groups} group(s) needs "
            f"{num_experts * groups * capacity} buffer rows; at most {MAX_ROWS} are accepted"
        )


def _routing(value: Routing, device: torch.device) -> None:
    if not isinstance(value, Routing):
        raise TypeError(f"routing must be a Routing, got {type(value).__name__}")
    tokens = (math.prod(value.shape),)
    tensor("routing.slot", value.slot, INDEX, tokens, device)
    tensor("routing.gate", value.gate, (torch.float32, torch.float64), tokens, device)
    buffer: tuple[int, ...] = tokens
    if value.layout == "padded" and value.capacity is not None:
        buffer = (value.counts.shape[0], value.groups * value.capacity)
    tensor("routing.token", value.token, INDEX, buffer, device)


def dispatch(x: Tensor, routing: Routing) -> None:
    """x holds the tokens that `routing` describes."""
    rows("x", x, FLOATS)
    _routing(routing, x.device)
    if x.shape[:-1] != routing.shape and x.shape[:-1] != routing.slot.shape:
        raise ValueError(
            f"x must have the routed tokens' leading shape {list(routing.shape)}, "
            f"or that flattened, got {list(x.shape)}"
        )


def combine(expert_out: Tensor, routing: Routing, residual: Tensor | None) -> None:
    """`expert_out` has a row for each slot of `routing`, and `residual` one for each token."""
    rows("expert_out", expert_out, FLOATS)
    shape, device = expert_out.shape, expert_out.device
    _routing(routing, device)
    if shape[:-1] != routing.token.shape and shape[:-1] != (routing.token.numel(),):
        raise ValueError(
            f"expert_out must have the buffer's leading shape {list(routing.token.shape)}, "
            f"or that flattened, got {list(shape)}"
        )
    if residual is not None:
        tensor("residual", residual, FLOATS, (*routing.shape, shape[-1]), device)
