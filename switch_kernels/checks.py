"""Argument checks. Each error gives the argument, its value and what is accepted."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

MAX_EXPERTS = 4096
MAX_ROWS = 2**31 - 1

KERNEL_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FLOATS = (*KERNEL_FLOATS, torch.float64)
INDEX = (torch.int32,)
FP32 = (torch.float32,)
_MASKS = (torch.bool, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)

Dtypes = tuple[torch.dtype, ...]


def count(name: str, value: Any, least: int = 1, most: int | None = None) -> int:
    """`value` is an integer from `least` to `most`. A numpy one, which can wrap, is converted."""
    if type(value) is not int and not isinstance(value, torch.SymInt):
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if value < least or (most is not None and value > most):
        accepted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {accepted}, got {value}")
    return value


def number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """`value` is a number above 0 (or 0 itself, if `zero`) and below `below`."""
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if value < 0 or not value < below or (value == 0 and not zero):
        raise ValueError(f"{name} must be in {'[' if zero else '('}0, {below}), got {value}")
    return float(value)


def constant(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """A `number` that `torch.compile` is to treat as a constant."""
    if torch.compiler.is_compiling() and isinstance(value, (float, int)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        value = guard_scalar(value)
    return number(name, value, zero=zero, below=below)


def flag(name: str, value: object) -> bool:
    """`value` is True or False."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, accepted: tuple[str, ...]) -> str:
    """`value` is one of `accepted`."""
    if value not in accepted:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, accepted))}, got {value!r}")
    return value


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


def optional(
    name: str, value: Tensor | None, dtypes: Dtypes, shape: Sequence[int], device: torch.device
) -> None:
    """`value` is absent, or such a `tensor`."""
    if value is not None:
        tensor(name, value, dtypes, shape, device)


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


def leading_shape(name: str, value: Sequence[int], tokens: int) -> None:
    """`value` is a shape with this many elements."""
    if math.prod(value) != tokens:
        raise ValueError(f"{name} must hold the {tokens} tokens, got {list(value)}")


def width(name: str, value: Tensor, accepted: int) -> None:
    """`value` is `[..., accepted]`."""
    if value.shape[-1] != accepted:
        raise ValueError(f"{name} must be [..., {accepted}], got {list(value.shape)}")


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
