"""A layer on a slice of a larger mesh, and what the ranks outside that slice hold."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor

from switch_kernels.distributed.collectives import reduce
from switch_kernels.runtime import private

_DRIFT = (
    "the copies of a sharded layer gave different outputs and would drift apart; give them the "
    "same tokens and random state, or move their dimension from copies into mesh"
)


def check_cover(mesh: DeviceMesh, stages: DeviceMesh | None, copies: DeviceMesh | None) -> None:
    """The three meshes together span all ranks, so no copy of the layer is unaccounted for."""
    given = {"mesh": mesh, "stages": stages, "copies": copies}
    ranks = {}
    for name, part in given.items():
        if isinstance(part, DeviceMesh):
            ranks[name] = part.mesh.flatten().tolist()
        elif part is not None or name == "mesh":
            raise TypeError(f"{name} must be a DeviceMesh, got {type(part).__name__}")
    others = [rank for part in ranks.values() for rank in part if rank != dist.get_rank()]
    if len(set(others)) < len(others):
        raise ValueError(f"mesh, stages and copies must share no dimension, got the ranks {ranks}")
    covered = math.prod(map(len, ranks.values()))
    if covered != dist.get_world_size():
        raise ValueError(
            f"mesh, stages and copies must cover all {dist.get_world_size()} ranks, got {covered}; "
            "copies of the layer on the rest would drift apart. Put data-parallel dimensions in "
            'mesh, and pass the others as stages=mesh["pp"] or copies=mesh["tp"]'
        )


@torch.no_grad()
def take_from_first(tensor: Tensor, groups: list[dist.ProcessGroup]) -> None:
    """Overwrites this rank's part of a tensor with that of each group's first rank."""
    if groups and not tensor.is_meta:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        shared = local.contiguous()
        for group in groups:
            dist.broadcast(shared, group=group, group_src=0)
        local.copy_(shared)


class Copies:
    """Slices that repeat the same step. They stay equal only while their outputs are equal."""

    def __init__(self, across: DeviceMesh, mesh: DeviceMesh) -> None:
        self.across, self.mesh, self.passed = across, mesh, False

    def check(self, output: Tensor) -> None:
        """Raises on all ranks of all copies. Reads the device only on the first eager call."""
        checksum = output.detach().sum(dtype=torch.float32).nan_to_num()
        highest, lowest = reduce(torch.stack([checksum, -checksum]), self.across, "max")
        equal = reduce((highest == -lowest).int(), self.mesh, "min")
        if torch.compiler.is_compiling() or self.passed:
            private.assert_on_device(equal, _DRIFT)
        elif equal:
            self.passed = True
        else:
            raise RuntimeError(_DRIFT)
