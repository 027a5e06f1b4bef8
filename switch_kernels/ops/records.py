"""Named tuples as the arguments and results of ops."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    tuple[int, ...]: "SymInt[]",
    float: "float",
    float | None: "float?",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def record(name: str, *parts: type, **more: Any) -> Any:
    """A named tuple with the fields of the parts, each once, and then `more`."""
    fields = {field: kind for part in parts for field, kind in part.__annotations__.items()}
    return NamedTuple(name, list((fields | more).items()))  # type: ignore[operator]


def gradients(*names: str) -> Any:
    """A record with an optional `grad_<name>` for each name."""
    return record("Gradients", **{f"grad_{name}": Tensor | None for name in names})


def schema(name: str, arguments: Iterable[type], results: Any) -> str:
    """The signature that `torch.library` reads. Every result is a tensor."""
    fields = [field for part in arguments for field in part.__annotations__.items()]
    listed = ", ".join(f"{_SCHEMA_TYPES[kind]} {field}" for field, kind in fields)
    return f"{name}({listed}) -> ({', '.join(['Tensor'] * len(results._fields))})"
