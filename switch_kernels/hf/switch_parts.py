"""Reads a Switch block's experts, to see whether one grouped step can stand in for them all.

This runs on every call, over five modules for each expert, so its loops run in C.
"""

import functools
from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import activations
from transformers.models.switch_transformers import modeling_switch_transformers as stock

from switch_kernels.hf.activations import fused_name
from switch_kernels.nn.plain import all_plain
from switch_kernels.runtime.private import own_children, own_parameters

# transformers' activations all work element by element.
_ELEMENTWISE = {c[0] if isinstance(c, tuple) else c for c in activations.ACT2CLS.values()}


class Parts(NamedTuple):
    """The modules of every expert, in the order of the router's outputs."""

    experts: Sequence[Any]
    wi: Sequence[Any]
    wo: Sequence[Any]
    act: Sequence[Any]
    dropout: Sequence[Any]


@functools.cache
def expert_names(count: int) -> tuple[str, ...]:
    """Stock finds an expert by its name, wherever it is in the dictionary."""
    return tuple(f"expert_{index}" for index in range(count))


def find_parts(holder: Any) -> Parts | None:
    """The parts, or `None` if one is missing."""
    try:
        experts = list(map(own_children(holder).__getitem__, expert_names(holder.num_experts)))
        children = map(itemgetter(*Parts._fields[1:]), map(own_children, experts))
        return Parts(experts, *zip(*children, strict=True))
    except KeyError:
        return None


def parameters_named(name: str, linears: Sequence[Any]) -> list[Tensor]:
    """Each linear layer's weight, or each one's bias."""
    try:
        return list(map(itemgetter(name), map(own_parameters, linears)))
    except KeyError:  # a plain attribute, as under DataParallel
        return list(map(attrgetter(name), linears))


def can_bypass(parts: Parts) -> bool:
    """Whether all experts compute stock's function, and nothing watches them do it."""
    linears = (*parts.wi, *parts.wo)
    return (
        all_plain(parts.experts, stock.SwitchTransformersDenseActDense)
        and all_plain(linears, nn.Linear)
        and set(map(type, parameters_named("bias", linears))) == {type(None)}
        and all_plain(parts.dropout, nn.Dropout)
        and len(set(map(attrgetter("p", "training"), parts.dropout))) == 1
        and _one_activation(parts.act)
    )


def _one_activation(modules: Sequence[nn.Module]) -> bool:
    first = modules[0]
    if type(first) not in _ELEMENTWISE or not all_plain(modules, type(first)):
        return False
    if fused_name(first) is not None:  # the class says which function it is
        return True
    stateless = not first.state_dict()
    return stateless and list(map(vars, modules)).count(vars(first)) == len(modules)
