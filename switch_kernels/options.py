"""Turns the routing options into a capacity and a plan that either implementation follows."""

import functools
import math
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.routing import Layout, Priority, Routing


def _ratio(factor: float) -> tuple[int, int]:
    fraction = Fraction(float(factor)).limit_denominator(10**6)
    return fraction.numerator, fraction.denominator


_cached_ratio = functools.lru_cache(_ratio)


def expert_capacity(tokens: int, num_experts: int, capacity_factor: float) -> int:
    """Slots per expert: `max(1, floor(capacity_factor * tokens / num_experts))`.

    The factor counts as the nearest fraction with a denominator of at most 10^6, so that
    180 * 1.4 / 2 is 126 and not just under it.
    """
    checks.count("tokens", tokens, least=0)
    checks.count("num_experts", num_experts)
    return _capacity(tokens, num_experts, capacity_factor)


def _capacity(tokens: int, num_experts: int, factor: float) -> int:
    ratio = _cached_ratio
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

        if isinstance(factor, (float, int)):
            factor = guard_scalar(factor)  # Fraction cannot take a symbolic float
        ratio = _ratio  # type: ignore[assignment]
    checks.number("capacity_factor", factor)
    numerator, denominator = ratio(factor)
    return max(1, tokens * numerator // (denominator * num_experts))


class Plan(NamedTuple):
    """Checked routing options for tokens of one shape."""

    shape: tuple[int, ...]
    mask: Tensor | None
    capacity: int | None
    groups: int
    priority: Priority
    layout: Layout

    def routing(self, *tensors: Tensor) -> Routing:
        """The `Routing` with these tensors, given in the order of its fields."""
        return Routing(*tensors, self.shape, self.capacity, self.groups, self.layout)  # type: ignore[call-arg,arg-type]


def plan(
    x: Tensor,
    num_experts: int,
    capacity_factor: float | None,
    capacity: int | None,
    mask: Tensor | None,
    group_size: int | None,
    priority: Priority,
    layout: Layout,
) -> Plan:
    """Checks the options for routing the rows of x, and resolves the capacity."""
    checks.choice("priority", priority, ("position", "gate"))
    checks.choice("layout", layout, ("padded", "packed"))
    checks.mask(mask, x)
    shape = tuple(x.shape)[:-1]
    tokens, groups = math.prod(shape), 1
    if group_size is None:
        group_size = tokens
    else:
        checks.count("group_size", group_size)
        if tokens % group_size != 0:
            raise ValueError(f"group_size must divide the {tokens} tokens, got {group_size}")
        groups = tokens // group_size
    if capacity is not None:
        checks.count("capacity", capacity, most=checks.MAX_ROWS)
    elif capacity_factor is not None:
        capacity = _capacity(group_size, num_experts, capacity_factor)
    if layout == "padded":
        if capacity is None:
            raise ValueError("capacity_factor=None needs layout='packed', got layout='padded'")
        checks.padded_rows(num_experts, groups, capacity)
    return Plan(shape, mask, capacity, groups, priority, layout)


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of x's buffer: autocast's where that applies, otherwise x's own."""
    kind = x.device.type
    if x.dtype is not torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype
