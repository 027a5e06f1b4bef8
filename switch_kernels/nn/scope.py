"""The mask that a `SwitchMLP` call uses and where it reports, by thread and by checkpoint."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from switch_kernels.nn import recomputation
from switch_kernels.routing import Routing
from switch_kernels.runtime import private


class Collection:
    """What the `SwitchMLP` calls inside one `collect` block gave."""

    def __init__(self) -> None:
        # Chains of (item, earlier items). torch.compile would guard on a list's length, and so
        # compile a block anew for each place in the model.
        self._losses: Any = ()
        self._routings: Any = ()

    @property
    def loss(self) -> Tensor:
        """The sum of the calls' weighted losses; zero without a call."""
        losses = _items(self._losses)
        if not losses:
            return torch.zeros(())
        return torch.stack([loss.to(losses[-1].device) for loss in losses]).sum()

    @property
    def routings(self) -> list[Routing]:
        """Each call's routing, in the order of the calls."""
        return _items(self._routings)

    def add_loss(self, loss: Tensor) -> None:
        """Makes a scalar part of `loss`."""
        self._losses = (loss, self._losses)

    def add_routing(self, routing: Routing) -> None:
        """Appends to `routings`."""
        self._routings = (routing, self._routings)


def _items(chain: Any) -> list[Any]:
    items = []
    while chain:
        item, chain = chain
        items.append(item)
    return items[::-1]


@dataclass
class _Region:
    """What a checkpointed region found around it in the forward pass."""

    mask: Tensor | None
    collected: bool


class _Place(NamedTuple):
    """The checkpointed regions and the backward pass that a scope was opened in."""

    unpack_hooks: tuple[object, ...] = ()
    recomputing: _Region | None = None
    backward_pass: int | None = None


class Scope:
    """The mask and the collection that apply to a stretch of code."""

    def __init__(
        self, mask: Tensor | None, collection: Collection | None, hidden: "Scope | None" = None
    ) -> None:
        self.mask = mask
        self.collection = collection
        self.grad_enabled = False  # where it was opened
        self.place: _Place | None = None
        self.hidden = hidden  # the thread's own scope, during a recomputation


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope = Scope(None, None)
        self.scope.place = _Place()


_thread = _Thread()


class _Current(ModuleType):
    """The state around the running code.

    It is a module because torch.compile does not trace into a module's attributes. It reads them on
    each call, and assigns them after it. So compiled code gets the same answers as eager code, in a
    recomputation too, and without a graph break.
    """

    @property
    @private.never_compiled
    def scope(self) -> Scope:
        """The innermost open scope, or a stand-in for the one that a recomputed region had."""
        scope, region = _thread.scope, recomputation.recall()
        place = scope.place or _Place()
        if region is not None and region is not place.recomputing:
            discarded = Collection() if region.collected else None
            scope, place = Scope(region.mask, discarded, hidden=scope), _Place()
        elif private.backward_pass() != place.backward_pass:  # a reentrant recomputation
            scope, place = Scope(None, None, hidden=scope), _Place()
        if hooks := private.unpack_hooks():
            inside = [hook for hook in hooks if hook not in place.unpack_hooks]
            recomputation.remember(inside, _Region(scope.mask, scope.collection is not None))
        return scope

    @scope.setter
    @private.never_compiled
    def scope(self, scope: Scope) -> None:
        scope = scope.hidden or scope
        if scope.place is None:
            scope.place = _Place(
                private.unpack_hooks(), recomputation.recall(), private.backward_pass()
            )
        _thread.scope = scope

    @property
    @private.never_compiled
    def in_autograd_function(self) -> bool:
        """Whether this is the forward of an autograd Function, as in a reentrant checkpoint."""
        return private.in_autograd_function()


current = _Current("current")


@contextlib.contextmanager
def open_scope(mask: Tensor | None, collection: Collection | None) -> Iterator[None]:
    """Inside the block, this thread's layers use `mask` and report to `collection`."""
    outer, scope = current.scope, Scope(mask, collection)
    scope.grad_enabled = torch.is_grad_enabled()
    current.scope = scope
    try:
        yield
    finally:
        current.scope = outer
