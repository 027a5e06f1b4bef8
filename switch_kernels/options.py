"""The routing options: one record, its validation, and the capacity that follows from it."""

import functools
import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from switch_kernels import checks

Layout = Literal["padded", "packed"]
Priority = Literal["position", "gate"]
Score = Literal["softmax", "sigmoid"]
Activation = Literal["relu", "gelu", "gelu_tanh", "swiglu"]

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "swiglu")
MAX_CHOICES = 32


class Options(NamedTuple):
    """How tokens are routed. `route` describes each field."""

    capacity_factor: float | None = 1.25
    capacity: int | None = None
    group_size: int | None = None
    priority: str = "position"
    layout: str = "padded"
    top_k: int = 1
    score: str = "softmax"
    normalize: bool = False
    jitter: float = 0.0


class Queues(NamedTuple):
    """Each expert has a queue in each of `groups`, with `capacity` slots or no limit."""

    capacity: int | None
    groups: int
    buffer_shape: tuple[int, ...]


def validated(given: Any, experts: int) -> Options:
    """The routing options of a record, checked, with its numbers as Python's own."""
    factor, capacity, group_size = given.capacity_factor, given.capacity, given.group_size
    if capacity is not None:
        factor, capacity = None, checks.count("capacity", capacity, most=checks.MAX_ROWS)
    elif factor is not None:
        factor = checks.constant("capacity_factor", factor)
    elif given.layout == "padded":
        raise ValueError("capacity_factor=None needs layout='packed', got layout='padded'")
    return Options(
        factor,
        capacity,
        None if group_size is None else checks.count("group_size", group_size),
        checks.choice("priority", given.priority, ("position", "gate")),
        checks.choice("layout", given.layout, ("padded", "packed")),
        checks.count("top_k", given.top_k, most=min(experts, MAX_CHOICES)),
        checks.choice("score", given.score, ("softmax", "sigmoid")),
        checks.flag("normalize", given.normalize),
        checks.constant("jitter", given.jitter, zero=True, below=1),
    )


def queues(options: Any, tokens: int, experts: int) -> Queues:
    """What validated options mean for this many tokens."""
    size, groups, choices = options.group_size, 1, tokens * options.top_k
    if size is None:
        size = tokens
    elif tokens % size != 0:
        raise ValueError(f"group_size must divide the {tokens} tokens, got {size}")
    else:
        groups = tokens // size
    if choices > checks.MAX_ROWS:
        raise ValueError(
            f"top_k={options.top_k} for {tokens} tokens makes {choices} choices; "
            f"at most {checks.MAX_ROWS} are accepted"
        )
    capacity = options.capacity
    if capacity is None and options.capacity_factor is not None:
        capacity = _capacity(size * options.top_k, experts, options.capacity_factor)
    if options.layout == "packed":
        return Queues(capacity, groups, (choices,))
    if experts * groups * capacity > checks.MAX_ROWS:
        raise ValueError(
            f"capacity {capacity} for {experts} experts and {groups} group(s) needs "
            f"{experts * groups * capacity} buffer rows; at most {checks.MAX_ROWS} are accepted"
        )
    return Queues(capacity, groups, (experts, groups * capacity))


def expert_capacity(tokens: int, num_experts: int, capacity_factor: float, top_k: int = 1) -> int:
    """Slots per expert: `max(1, floor(capacity_factor * top_k * tokens / num_experts))`.

    The factor counts as the nearest fraction with a denominator of at most 10^6, so that
    180 * 1.4 / 2 is 126 and not just under it.
    """
    return _capacity(
        checks.count("tokens", tokens, least=0) * checks.count("top_k", top_k),
        checks.count("num_experts", num_experts),
        checks.constant("capacity_factor", capacity_factor),
    )


def _ratio(factor: float) -> tuple[int, int]:
    fraction = Fraction(factor).limit_denominator(10**6)
    return fraction.numerator, fraction.denominator


_cached_ratio = functools.lru_cache(_ratio)


def _capacity(choices: int, experts: int, factor: float) -> Any:
    numerator, denominator = (_ratio if torch.compiler.is_compiling() else _cached_ratio)(factor)
    capacity = choices * numerator // (denominator * experts)
    return max(1, capacity) if type(capacity) is int else torch.sym_max(1, capacity)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of x's buffer: autocast's where that applies, otherwise x's own."""
    kind = "cuda" if x.is_cuda else x.device.type
    if x.dtype is not torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def count_rows(tensor: Any) -> int:
    """How many rows a `[..., width]` tensor has."""
    return math.prod(tensor.shape[:-1])
