"""Every use of torch's private API. Each stands in for a public call that is missing or slow."""

from collections.abc import Iterable
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

TRACING_TENSORS = (FakeTensor, FunctionalTensor)

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks = itemgetter(*_HOOKS)
_global_hooks = itemgetter(*[f"_global{name}" for name in _HOOKS])


def raw_stream(device: torch.device) -> int:
    """The current stream's handle. `torch.cuda.current_stream` takes microseconds."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def current_gpu() -> int:
    """`torch.cuda.current_device`, for a process that already has CUDA tensors."""
    return torch._C._cuda_getDevice()


def is_traced() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` wants to see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def in_forward_mode() -> bool:
    """Whether a forward-mode differentiation is under way."""
    return forward_ad._current_level >= 0


def any_hooks(modules: Iterable[nn.Module]) -> bool:
    """Whether calling any of the modules would run a hook. Loops in C, for hundreds of experts."""
    if torch.compiler.is_dynamo_compiling():  # which guards on what it sees read by name
        tables = [getattr(module, name) for module in modules for name in _HOOKS]
        return any(len(t) for t in tables + [getattr(_module, f"_global{n}") for n in _HOOKS])
    own = chain.from_iterable(map(_own_hooks, map(vars, modules)))
    return any(_global_hooks(vars(_module))) or any(own)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's table of parameters. `Module.parameters` takes microseconds."""
    return module._parameters


def register_named_tuple(kind: type) -> None:
    """Lets an exported program that returns this named tuple be saved."""
    pytree._register_namedtuple(kind, serialized_type_name=f"switch_kernels.{kind.__name__}")
