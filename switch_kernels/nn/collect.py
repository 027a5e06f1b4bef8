"""Gathers the losses and routings of layers that return only a tensor."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from switch_kernels import checks
from switch_kernels.nn.scope import Collection, current, open_scope


@contextlib.contextmanager
def collect(mask: Tensor | None = None) -> Iterator[Collection]:
    """Gathers the `loss` and `routings` of the `SwitchMLP` calls that this thread makes inside.

    `mask` is true for real tokens, and goes to each of those calls. A block inside another has its
    own mask and keeps its loss, so that none is counted twice; its routings show in both.
    """
    if mask is not None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor, got {type(mask).__name__}")
        checks.mask(mask, mask[..., None])
        mask = mask != 0  # a copy, since a recomputation reads it after the caller has moved on
    outer, collection = current.scope.collection, Collection()
    with open_scope(mask, collection):
        yield collection
    if outer is not None:
        for routing in collection.routings:
            outer.add_routing(routing)
