"""Spreads a layer's parameters over a mesh."""

import functools
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from switch_kernels.distributed.layer import NO_DDP, ShardedSwitchLayer
from switch_kernels.nn.layer import SwitchLayer

Layer = TypeVar("Layer", bound=SwitchLayer)


def shard_experts(layer: Layer, mesh: DeviceMesh) -> Layer:
    """Gives each rank of the mesh's last dimension an equal share of the experts, in place.

    Call it on every rank, before `fully_shard` and the optimizer. The mesh covers all ranks, and
    is `(expert,)` or `(data, expert)`. The layer then averages its own gradients over the ranks.
    """
    _check(layer, mesh)
    _refuse_ddp_from_now_on()
    # As FSDP units the parameters become DTensors on this mesh, which clipping, foreach optimizers
    # and checkpoints understand and which a later `fully_shard(model)` leaves alone. The layer
    # never calls the units, so FSDP never gathers them.
    for module in (layer.router, layer.experts):
        fully_shard(module, mesh=mesh)
    if mesh.ndim == 2:
        with torch.no_grad():
            for parameter in layer.parameters():
                if isinstance(parameter, DTensor) and not parameter.is_meta:
                    dist.broadcast(parameter.to_local(), group=mesh.get_group(0), group_src=0)
    kind = type(layer)
    bases = (ShardedSwitchLayer,) if kind is SwitchLayer else (kind, ShardedSwitchLayer)
    layer.__class__ = type(f"Sharded{kind.__name__}", bases, {})
    layer.mesh = mesh  # type: ignore[assignment]
    return layer


def _check(layer: SwitchLayer, mesh: DeviceMesh) -> None:
    """Reads nothing that differs between ranks, so all raise alike."""
    if not isinstance(layer, SwitchLayer):
        raise TypeError(f"layer must be a SwitchLayer, got {type(layer).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim > 2 or mesh.size() != dist.get_world_size():
        raise ValueError(
            f"mesh must be (expert,) or (data, expert) and cover all {dist.get_world_size()} "
            f"ranks, got shape {mesh.shape}; with a slice of a mesh, its copies would drift apart"
        )
    if layer.num_experts % mesh.size(-1):
        raise ValueError(
            f"num_experts must be a multiple of the {mesh.size(-1)} ranks in the mesh's last "
            f"dimension, got {layer.num_experts}"
        )
    if layer.group_size is not None:
        raise ValueError(
            f"group_size must be None, got {layer.group_size}: each rank's tokens form one group"
        )
    if any(isinstance(parameter, DTensor) for parameter in layer.parameters()):
        raise ValueError("layer is already sharded; call shard_experts once, before fully_shard")
    for name, parameter in layer.experts.named_parameters():
        if parameter.shape[:1] != (layer.num_experts,):
            raise ValueError(
                f"experts.{name} must be [{layer.num_experts}, ...], one entry per expert, "
                f"got {list(parameter.shape)}"
            )
    for name, _ in layer.experts.named_buffers():
        raise ValueError(f"experts must have no buffers, which cannot be sharded; got {name}")


@functools.cache
def _refuse_ddp_from_now_on() -> None:
    """DDP's constructor copies the first rank's weights to the rest, so forward is too late."""

    def check(parent: nn.Module, name: str, child: Any) -> None:
        if isinstance(parent, DistributedDataParallel) and any(
            isinstance(module, ShardedSwitchLayer) for module in child.modules()
        ):
            raise TypeError(NO_DDP)

    nn.modules.module.register_module_module_registration_hook(check)
