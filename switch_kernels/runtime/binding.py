"""Binds named arguments to a Triton kernel, and finds the variant compiled for them.

A parameter's annotation says how it is specialised. Tensors come first.

| Annotation     | Compiled for                                          |
| `tl.tensor`    | its dtype and 16-byte alignment; None if it is absent |
| `tl.int64`     | a row stride: whether it is a multiple of 8           |
| `tl.int32`, `tl.float32` | nothing; 0 if it is absent                  |
| `tl.constexpr` | its value                                             |
"""

import functools
from typing import Any, NamedTuple

import torch
import triton.language as tl

from switch_kernels.runtime import backend
from switch_kernels.runtime.backend import Launch, Variant
from switch_kernels.runtime.tuning import Config

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

loaded: dict[tuple[Any, ...], Launch] = {}


class Bound(NamedTuple):
    """A launch, the places of its tensors, and the arguments after those."""

    launch: Launch
    places: list[int]
    rest: list[Any]


class _Parameters(NamedTuple):
    tensors: list[str]
    numbers: list[str]
    strides: list[str]
    constants: list[str]


@functools.cache
def _parameters(function: Any) -> _Parameters:
    kinds = {name: kind for name, kind in function.__annotations__.items() if name != "return"}
    groups = ((tl.tensor,), (tl.int32, tl.float32), (tl.int64,), (tl.constexpr,))
    found = [[n for n, kind in kinds.items() if any(kind is k for k in group)] for group in groups]
    if [name for names in found for name in names] != list(kinds):
        raise TypeError(f"{function.__name__} must take tensors, numbers, strides and constants")
    return _Parameters(*found)


def bind(kernel: Any, arguments: dict[str, Any], config: Config, device: torch.device) -> Bound:
    """Takes the arguments that the kernel names. An absent tensor has place 0, which holds None."""
    names = _parameters(kernel.fn)
    tensors = [arguments.get(name) for name in names.tensors]
    strides = [arguments.get(name, 0) for name in names.strides]
    constants = [arguments[name] for name in names.constants]
    kinds = [t and (t.dtype, t.aligned, t.block) for t in tensors]
    whole = [stride % 8 == 0 for stride in strides]
    key = (kernel.fn, device, config.warps, config.stages, *kinds, *whole, *constants)
    if (launch := loaded.get(key)) is None:
        variant = _variant(kernel, arguments, config)
        launch = loaded[key] = backend.load_kernel(kernel, variant, device)
    numbers = [arguments.get(name, 0) for name in names.numbers]
    return Bound(launch, [t.place if t else 0 for t in tensors], numbers + strides + constants)


def _variant(kernel: Any, arguments: dict[str, Any], config: Config) -> Variant:
    names = _parameters(kernel.fn)
    types = dict.fromkeys(kernel.arg_names, "constexpr")
    divisors: dict[str, int] = {}
    for name in names.tensors:
        if (tensor := arguments.get(name)) is None:
            continue
        if tensor.block:
            types[name] = f"tensordesc<{_TYPES[tensor.dtype]}{list(tensor.block)}>"
        else:
            types[name] = f"*{_TYPES[tensor.dtype]}"
            divisors |= {name: 16} if tensor.aligned else {}
    for name in names.numbers:
        types[name] = "i32" if kernel.fn.__annotations__[name] is tl.int32 else "fp32"
    for name in names.strides:
        types[name] = "i64"
        divisors |= {name: 8} if arguments.get(name, 0) % 8 == 0 else {}
    constants = {name: arguments.get(name) for name, kind in types.items() if kind == "constexpr"}
    return Variant(types, constants, divisors, config.warps, config.stages)
