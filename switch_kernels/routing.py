"""The record of one routing decision."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from torch import Tensor
from torch.utils import _pytree as pytree

Layout = Literal["padded", "packed"]
Priority = Literal["position", "gate"]


@dataclass(frozen=True, eq=False)
class Routing:
    """Where each of T flattened tokens goes among N experts, and the router's losses.

    Attributes:
        expert: `[T]` int32. The chosen expert, also for a dropped token; -1 for padding.
        gate: `[T]` fp32, differentiable. The chosen expert's probability; 0 for padding.
        slot: `[T]` int32. The token's row in the flattened buffer; -1 if dropped or padding.
        token: int32, in the buffer's leading shape. Each row's token; -1 for an unused row.
        logits: `[T, N]` fp32, differentiable. Zero for padding.
        counts: `[N]` int32. How many tokens chose each expert.
        kept: `[N]` int32. How many of those got a slot.
        offsets: `[N]` int32. Where each expert's rows end in the flattened buffer.
        prob_sum: `[N]` fp32, differentiable. The probabilities summed over real tokens.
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
    def drop_rate(self) -> Tensor:
        """Dropped tokens over real tokens, as a scalar tensor; 0 without real tokens."""
        real = self.counts.sum()
        return (real - self.kept.sum()) / real.clamp(min=1)


_TENSORS = tuple(field.name for field in fields(Routing) if field.type is Tensor)


def _flatten(routing: Routing) -> tuple[list[Any], Any]:
    context = (routing.shape, routing.capacity, routing.groups, routing.layout)
    return [getattr(routing, name) for name in _TENSORS], context


def _flatten_with_keys(routing: Routing) -> tuple[list[tuple[Any, Any]], Any]:
    tensors, context = _flatten(routing)
    return list(zip(map(pytree.GetAttrKey, _TENSORS), tensors, strict=True)), context


pytree.register_pytree_node(
    Routing,
    _flatten,
    lambda tensors, context: Routing(*tensors, *context),
    serialized_type_name="switch_kernels.Routing",
    flatten_with_keys_fn=_flatten_with_keys,
)
