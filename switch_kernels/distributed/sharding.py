"""Spreads a layer's parameters over a mesh."""

import functools
import zlib
from typing import TypeVar

from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor

from switch_kernels.distributed.agreement import check_once
from switch_kernels.distributed.layer import ShardedSwitchLayer, check_rank_is_one_group
from switch_kernels.distributed.slices import check_cover
from switch_kernels.nn.layer import SwitchLayer

Layer = TypeVar("Layer", bound=SwitchLayer)


def shard_experts(
    layer: Layer,
    mesh: DeviceMesh,
    *,
    stages: DeviceMesh | None = None,
    copies: DeviceMesh | None = None,
) -> Layer:
    """Gives each rank of the mesh's last dimension an equal share of the experts, in place.

    Call it on every rank that holds the layer, before `fully_shard` and the optimizer. The layer
    then averages its own gradients over `mesh`. The three meshes together must cover all ranks.

    Args:
        layer: With its adapters and custom modules already in place.
        mesh: `(expert,)` or `(data, ..., expert)`. It may be a slice of a larger mesh.
        stages: The dimensions along which ranks hold other layers, as in a pipeline.
        copies: The dimensions along which ranks run this layer on the same tokens, as under
            tensor parallelism. Training raises if their outputs differ.
    """
    if not isinstance(layer, SwitchLayer):
        raise TypeError(f"layer must be a SwitchLayer, got {type(layer).__name__}")
    check_cover(mesh, stages, copies)
    _check(layer, mesh, copies)
    layer.__class__ = _sharded_class(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, ShardedSwitchLayer)
    layer._shard(mesh, copies)
    return layer


@functools.cache
def _sharded_class(kind: type) -> type:
    """One class for all layers of a kind, so that they share compiled code."""
    bases = (ShardedSwitchLayer,) if kind is SwitchLayer else (kind, ShardedSwitchLayer)
    return type(f"Sharded{kind.__name__}", bases, {})


def _check(layer: SwitchLayer, mesh: DeviceMesh, copies: DeviceMesh | None) -> None:
    """Compares the ranks' layers first, so that all raise alike."""
    tensors = [
        (name, tensor)
        for module in (layer.router, layer.experts)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
    ]
    shapes = repr([(name, tensor.shape, tensor.dtype) for name, tensor in tensors])
    description = {
        "num_experts": layer.num_experts,
        "d_model": layer.d_model,
        "the checksum of the parameters' names, shapes and dtypes": zlib.crc32(shapes.encode()),
    }
    for part in (mesh, copies):
        if part is not None:
            check_once(description, part)
    if layer.num_experts % mesh.size(-1):
        raise ValueError(
            f"num_experts must be a multiple of the {mesh.size(-1)} ranks in the mesh's last "
            f"dimension, got {layer.num_experts}"
        )
    if any(isinstance(tensor, DTensor) for _, tensor in tensors):
        raise ValueError("layer is already sharded; call shard_experts once, before fully_shard")
    check_rank_is_one_group(layer)
    for name, parameter in layer.experts.named_parameters():
        if parameter.shape[:1] != (layer.num_experts,):
            raise ValueError(
                f"experts.{name} must be [{layer.num_experts}, ...], one entry per expert, "
                f"got {list(parameter.shape)}"
            )
    for name, _ in layer.experts.named_buffers():
        raise ValueError(
            f"experts must have no buffers, which cannot be sharded; got experts.{name}"
        )
