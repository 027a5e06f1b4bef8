"""The one test of whether the kernels may read a module's parameters in place of calling it."""

from collections.abc import Sequence

from torch import Tensor, nn

from switch_kernels.runtime import private

_PLAIN = {Tensor, nn.Parameter, type(None), *private.TRACING_TENSORS}


def is_plain_tensor(tensor: Tensor | None) -> bool:
    """False for a subclass with its own arithmetic, such as a quantized or a sharded tensor."""
    return type(tensor) in _PLAIN


def is_plain(module: nn.Module, *classes: type) -> bool:
    """Whether nothing could tell that the module was not called. Its children are not looked at.

    It is exactly one of the classes, has no hook and its class's `forward`, and holds plain
    tensors. Wrapping, parametrizing and sharding change the class; pruning adds a hook; offloading
    replaces `forward`.
    """
    return all_plain((module,), *classes)


def all_plain(modules: Sequence[nn.Module], *classes: type) -> bool:
    """`is_plain` for each, in one loop, since a model can have hundreds of experts in a block."""
    for module in modules:
        if type(module) not in classes or ("forward" in module.__dict__ and _is_replaced(module)):
            return False
        for parameter in private.own_parameters(module).values():
            if type(parameter) not in _PLAIN:
                return False
    return not private.any_hooks(modules)


def _is_replaced(module: nn.Module) -> bool:
    forward = module.forward  # accelerate puts the original back as an attribute
    own = getattr(forward, "__func__", None) is type(module).forward
    return not own or getattr(forward, "__self__", None) is not module
