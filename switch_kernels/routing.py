"""The record of one routing decision."""

import dataclasses
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.options import MAX_CHOICES, Layout
from switch_kernels.runtime.private import pytree


@dataclasses.dataclass(frozen=True, eq=False)
class Routing:
    """Where the k choices of each of T flattened tokens go among N experts, and the losses.

    With k above 1, the fields of `[T]` are `[T, k]`. After `route_choices`, which sees no logits,
    `logits`, `prob_sum` and the losses are `None`.

    Attributes:
        expert: `[T]` int32. The chosen expert, also for a dropped choice; -1 for padding.
        gate: `[T]` fp32, differentiable. The chosen expert's score; 0 for padding.
        slot: `[T]` int32. The choice's row in the flattened buffer; -1 if dropped or padding.
        token: int32, in the buffer's leading shape. Each row's token; -1 for an unused row.
        logits: `[T, N]` fp32, differentiable. Zero for padding.
        counts: `[N]` int32. How many choices named each expert.
        kept: `[N]` int32. How many of those got a slot.
        offsets: `[N]` int32. Where each expert's rows end in the flattened buffer.
        prob_sum: `[N]` fp32, differentiable. `score / sum(score)`, summed over real tokens.
        aux_loss: The unweighted load-balancing loss, 1 for uniform routing.
        z_loss: The unweighted mean of `logsumexp(logits) ** 2`.
        shape: The tokens' leading shape.
        capacity: Slots per expert and group, or `None` if nothing is dropped.
        groups: How many groups the capacity applies to.
        layout: `"padded"` or `"packed"`.
    """

    expert: Tensor
    gate: Tensor
    slot: Tensor
    token: Tensor
    logits: Tensor
    counts: Tensor
    kept: Tensor
    offsets: Tensor
    prob_sum: Tensor
    aux_loss: Tensor
    z_loss: Tensor
    shape: tuple[int, ...]
    capacity: int | None
    groups: int
    layout: Layout

    @property
    def top_k(self) -> int:
        """The choices per token."""
        return top_k_of(self.slot)

    @property
    def drop_rate(self) -> Tensor:
        """Dropped over real choices, as a scalar tensor; 0 without real choices."""
        real = self.counts.sum()
        return (real - self.kept.sum()) / real.clamp(min=1)

    def detach(self) -> "Routing":
        """The same routing without its autograd graph, as for logging."""
        return pytree.tree_map(lambda tensor: tensor.detach(), self)

    def to(self, device: torch.device | str | int) -> "Routing":
        """The same routing on another device."""
        return pytree.tree_map(lambda tensor: tensor.to(device=device), self)


_TENSORS = tuple(field.name for field in dataclasses.fields(Routing) if field.type is Tensor)


def routing_of(tensors: Any, shape: Sequence[int], queues: Any, layout: str) -> Routing:
    """From a record that has the tensors by name. Those that it lacks are None."""
    found: list[Any] = [getattr(tensors, name, None) for name in _TENSORS]
    found += (tuple(shape), queues.capacity, queues.groups, layout)
    return Routing(*found)


def check_routing(value: Routing, device: torch.device) -> None:
    """`value` is a `Routing` on this device, whose indices and gates fit each other."""
    if not isinstance(value, Routing):
        raise TypeError(f"routing must be a Routing, got {type(value).__name__}")
    tokens, top_k = math.prod(value.shape), value.top_k
    choices = per_choice(tokens, top_k)
    checks.tensor("routing.slot", value.slot, checks.INDEX, choices, device)
    checks.tensor("routing.gate", value.gate, (torch.float32, torch.float64), choices, device)
    buffer: tuple[int, ...] = (tokens * top_k,)
    if value.layout == "padded" and value.capacity is not None:
        buffer = (value.counts.shape[0], value.groups * value.capacity)
    checks.tensor("routing.token", value.token, checks.INDEX, buffer, device)


def check_routed(x: Tensor, routing: Routing) -> None:
    """x holds the tokens that `routing` describes."""
    checks.rows("x", x, checks.FLOATS)
    check_routing(routing, x.device)
    if x.shape[:-1] != routing.shape and x.shape[:-1] != routing.slot.shape[:1]:
        raise ValueError(
            f"x must have the routed tokens' leading shape {list(routing.shape)}, "
            f"or that flattened, got {list(x.shape)}"
        )


def check_choices_shape(slot: Tensor, tokens: int | None, device: torch.device) -> tuple[int, ...]:
    """`slot` is `[T]` or `[T, k]`, for this many tokens if they are known. Returns its shape."""
    checks.tensor("slot", slot, checks.INDEX, device=device)
    checks.count("slot.ndim", slot.ndim, 1, 2)
    checks.count("slot.numel()", slot.numel(), 0, checks.MAX_ROWS)
    top_k = checks.count("top_k (slot.shape[1])", top_k_of(slot), most=MAX_CHOICES)
    shape = per_choice(slot.shape[0] if tokens is None else tokens, top_k)
    checks.tensor("slot", slot, checks.INDEX, shape)
    return shape


def top_k_of(slot: Any) -> int:
    """The choices per token, from the shape of `slot`."""
    return 1 if len(slot.shape) < 2 else slot.shape[1]


def per_choice(tokens: int, top_k: int) -> tuple[int, ...]:
    """The shape of `expert`, `gate` and `slot`."""
    return (tokens,) if top_k == 1 else (tokens, top_k)


def _flatten(routing: Routing) -> tuple[list[Any], Any]:
    names = tuple(name for name in _TENSORS if getattr(routing, name) is not None)
    context = (names, routing.shape, routing.capacity, routing.groups, routing.layout)
    return [getattr(routing, name) for name in names], context


def _flatten_with_keys(routing: Routing) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, context = _flatten(routing)
    return list(zip(map(pytree.GetAttrKey, context[0]), tensors, strict=True)), context


def _unflatten(tensors: Any, context: Any) -> Routing:
    names, *rest = context
    found: dict[str, Any] = dict(zip(names, tensors, strict=True))
    fields: list[Any] = [found.get(name) for name in _TENSORS]
    return Routing(*fields, *rest)


pytree.register_pytree_node(
    Routing,
    _flatten,
    _unflatten,
    serialized_type_name="switch_kernels.Routing",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: tuple(
        tuple(part) if isinstance(part, list) else part for part in json.loads(text)
    ),
    flatten_with_keys_fn=_flatten_with_keys,
)
