"""A sharded module's parameters: DTensors at rest, and plain tensors while it computes."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from switch_kernels.runtime import private


@dataclass
class Sharding:
    """How the router or the experts lie on the mesh, and how their gradients are reduced.

    Attributes:
        mesh: Parameters are split along its last dimension and repeated along the others.
        gathered: Whether the module computes with whole parameters, or with this rank's part.
        divisor: Divides the sum of the ranks' gradients.
        plain: The class that the built-in module has now, if that is what was sharded.
    """

    mesh: DeviceMesh
    gathered: bool
    divisor: float
    plain: tuple[type, ...] = ()

    def to_local(self, parameter: DTensor) -> Tensor:
        """The tensor to compute with. Its backward reduces the gradient over the mesh."""
        partial = [Partial() for _ in range(self.mesh.ndim)]
        if self.gathered:
            # Ranks whose dtypes differ are told so after this exchange, so it must not notice.
            wide: Any = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
            whole = wide.redistribute(placements=[Replicate() for _ in partial])
            return self._scaled(whole.to_local(grad_placements=partial)).to(parameter.dtype)
        # The rows of the whole last dimension meet here, so only replicas need their sum.
        if self.mesh.ndim == 1 or not (parameter.requires_grad and torch.is_grad_enabled()):
            return self._scaled(parameter.to_local())
        reduced_in_backward = parameter.redistribute(placements=parameter.placements)
        return self._scaled(reduced_in_backward.to_local(grad_placements=[*partial[1:], Shard(0)]))

    def _scaled(self, local: Tensor) -> Tensor:
        return local if self.divisor == 1 else _DivideGradient.apply(local, self.divisor)


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, divisor: float) -> Tensor:
        ctx.divisor = divisor
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad / ctx.divisor, None


class ShardedModule(nn.Module):
    """Mixed into the router, the experts and their submodules.

    Each makes its own parameters local when it is called, because activation checkpointing calls
    it again during backward, from outside the layer.
    """

    _sharding: Sharding | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with local_parameters(self, self._sharding):
            return super().__call__(*args, **kwargs)

    def set_gradient_divide_factor(self, factor: float) -> None:
        """As on any FSDP unit: the gradients are the sum over the ranks, divided by `factor`."""
        assert self._sharding is not None
        self._sharding.divisor = factor

    def set_all_reduce_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        """FSDP does not reduce these gradients, so it would never run the hook."""
        raise TypeError(
            "set_all_reduce_hook does not apply to a sharded layer's router or experts; "
            "use register_hook on their parameters"
        )


def shard(module: nn.Module, built_in: type, mesh: DeviceMesh, gathered: bool) -> Sharding:
    """Leaves each rank its part of every parameter, where FSDP will not gather it."""
    sharding, is_built_in = Sharding(mesh, gathered, mesh.size()), type(module) is built_in
    repeated = [Replicate()] * (mesh.ndim - 1)
    sharded: dict[Tensor, nn.Parameter] = {}  # so that tied parameters stay tied
    for parameter, owner, name, _ in parameters_of(module):
        if parameter not in sharded:
            placements = [*repeated, Shard(0) if parameter.ndim else Replicate()]
            part = distribute_tensor(parameter.detach(), mesh, placements, src_data_rank=None)
            sharded[parameter] = nn.Parameter(part.clone(), parameter.requires_grad)
        setattr(owner, name, sharded[parameter])
    for buffer in module.buffers():
        if not buffer.is_meta:
            buffer.data = buffer.to(mesh.device_type)
    # A later `fully_shard(model)` skips FSDP units. This one is empty, so it has nothing to gather.
    # It gets only the last dimension, since FSDP refuses more than two.
    line = DeviceMesh.from_group(mesh.get_group(mesh.ndim - 1), mesh.device_type)
    fully_shard(module, mesh=line, ignored_params=set(sharded.values()))
    private.remove_fsdp_hooks(module)
    for owner in module.modules():
        if owner is module or next(owner.parameters(), None) is not None:
            owner.__class__ = _sharded_class(type(owner))  # type: ignore[arg-type]
            owner._sharding = sharding  # type: ignore[assignment]
    if is_built_in:
        sharding.plain = (type(module),)
    return sharding


def sharded_parameters(name: str, module: nn.Module, sharding: Sharding) -> list[Tensor]:
    """The module's parameters. Refuses later additions, which nothing would keep in step."""
    found = parameters_of(module)
    added = [
        held.path
        for held in found
        if not (isinstance(held.owner, ShardedModule) and isinstance(held.parameter, DTensor))
    ]
    for path, buffer in module.named_buffers():
        if isinstance(buffer, DTensor) or not sharding.gathered:
            added.append(path)
    if added:
        raise ValueError(
            f"{name}.{added[0]} was added after shard_experts; replace, adapt, prune or "
            f"parametrize the {name} before sharding the layer"
        )
    return [held.parameter for held in found]


@functools.cache
def _sharded_class(kind: type) -> type:
    return type(f"Sharded{kind.__name__.removeprefix('FSDP')}", (ShardedModule, kind), {})


class Held(NamedTuple):
    """A parameter, and where a module holds it."""

    parameter: Any
    owner: nn.Module
    name: str
    path: str


def parameters_of(module: nn.Module) -> list[Held]:
    """With true paths, which a wrapper's `named_parameters` may shorten."""
    return [
        Held(parameter, owner, name, f"{path}.{name}" if path else name)
        for path, owner in module.named_modules()
        for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
    ]


@contextlib.contextmanager
def local_parameters(module: nn.Module, sharding: Sharding | None) -> Iterator[list[Tensor]]:
    """Inside, the module's sharded parameters are these plain tensors, for its hooks too."""
    found = [held for held in parameters_of(module) if isinstance(held.parameter, DTensor)]
    if sharding is None or not found:
        yield []
        return
    local = {held.path: sharding.to_local(held.parameter) for held in found}
    try:
        with private.swap_parameters(module, local):
            yield list(local.values())
    finally:
        if not torch.compiler.is_compiling():
            # A parametrization that lasts for one call, as peft's does, leaves a buffer behind.
            for held in found:
                setattr(held.owner, held.name, held.parameter)
