"""The Switch paper's weight initialisation, for whole and for sharded tensors."""

import math
from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def init_weight(weight: Tensor) -> None:
    """Draws from a normal of variance 0.1 / fan-in, cut at two sigma."""
    if weight.is_meta:
        return
    std, generator = math.sqrt(0.1 / weight.shape[-1]), None
    if hasattr(weight, "device_mesh"):
        weight, generator = _local_shard(weight)
    # In at least fp32, since 16-bit draws are too coarse for the tails, and an expert at a time.
    for matrix in weight if weight.ndim > 2 else (weight,):
        draw = torch.empty_like(matrix, dtype=torch.promote_types(matrix.dtype, torch.float32))
        nn.init.trunc_normal_(draw, std=std, a=-2 * std, b=2 * std, generator=generator)
        matrix.copy_(draw)


def _local_shard(weight: Any) -> tuple[Tensor, torch.Generator]:
    """A DTensor's shard, and a generator that differs between shards and not between replicas."""
    from torch.distributed.tensor import distribute_tensor  # slow to import

    mesh, shard = weight.device_mesh, 0
    for dim, placement in enumerate(weight.placements):
        if not placement.is_replicate():
            shard = shard * mesh.size(dim) + mesh.get_local_rank(dim)
    seed = int(distribute_tensor(torch.randint(2**31, (1,)), mesh).to_local())  # the first rank's
    return weight.to_local(), torch.Generator(weight.device).manual_seed(seed + shard)
