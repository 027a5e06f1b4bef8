"""The one test of whether the kernels may read a module's parameters in place of calling it."""

from collections.abc import Sequence
from itertools import chain
from operator import methodcaller

import torch
from torch import Tensor, nn

from switch_kernels.runtime import private

_PLAIN = {Tensor, nn.Parameter, type(None), *private.TRACING_TENSORS}
_names_forward = methodcaller("__contains__", "forward")


def is_plain_tensor(tensor: Tensor | None) -> bool:
    """False for a subclass with its own arithmetic, such as a quantized or a sharded tensor."""
    return type(tensor) in _PLAIN


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether nothing could tell that the module was not called. Its children are not looked at.

    It is exactly one of the classes, has no hook and its class's `forward`, and holds plain
    tensors. Wrapping, parametrizing and sharding change the class; pruning adds a hook; offloading
    replaces `forward`.
    """
    return (
        type(module) in classes
        and not private.any_hooks((module,))
        and _has_own_forward(module)
        and all(map(is_plain_tensor, private.own_parameters(module).values()))
    )


def all_plain(modules: Sequence[nn.Module], *classes: type) -> bool:
    """`is_plain` for each. It loops in C, since a model can have hundreds of experts in a block."""
    if torch.compiler.is_dynamo_compiling() or any(map(_names_forward, map(vars, modules))):
        return all(is_plain(module, *classes) for module in modules)
    parameters = map(methodcaller("values"), map(private.own_parameters, modules))
    return (
        set(map(type, modules)).issubset(classes)
        and not private.any_hooks(modules)
        and _PLAIN.issuperset(map(type, chain.from_iterable(parameters)))
    )


def _has_own_forward(module: nn.Module) -> bool:
    if "forward" not in module.__dict__:
        return True
    forward = module.forward  # accelerate puts the original back as an attribute
    own = getattr(forward, "__func__", None) is type(module).forward
    return own and getattr(forward, "__self__", None) is module
