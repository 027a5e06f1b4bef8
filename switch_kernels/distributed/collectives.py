"""The differentiable collectives of a sharded layer."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import Function
from torch.distributed import DeviceMesh

Grads = tuple[Tensor | None, ...]


def _exchange(
    rows: Tensor, sent: list[int], received: list[int], length: int, group: Any
) -> Tensor:
    out = rows.new_empty(length, rows.shape[1])
    out[sum(received) :].zero_()
    source = rows[: sum(sent)].contiguous()
    dist.all_to_all_single(out[: sum(received)], source, received, sent, group)
    return out


class Exchange(Function):
    """Sends each rank its run of `rows`, and returns `length` rows that start with what came.

    The `anchors` are parameters. They make every rank join the backward exchange, even one whose
    own rows need no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        sent: list[int],
        received: list[int],
        length: int,
        group: Any,
        *anchors: Tensor,
    ) -> Tensor:
        ctx.way_back = (received, sent, len(rows), group)
        return _exchange(rows, sent, received, length, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return Exchange.apply(grad, *ctx.way_back), *[None] * (len(ctx.needs_input_grad) - 1)


class SumOverRanks(Function):
    """The sum over a group, whose gradient is the sum of the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return SumOverRanks.apply(grad, ctx.group), None


class LocalShard(Function):
    """A rank's shard of a parameter. Its gradient becomes that of the mean of the ranks' losses.

    What arrives is already the sum over the expert dimension, since all its ranks use the shard.
    """

    @staticmethod
    def forward(ctx: Any, shard: Tensor, mesh: DeviceMesh) -> Tensor:
        ctx.mesh = mesh
        return shard

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        mesh = ctx.mesh
        grad = (grad / mesh.size()).contiguous()
        if mesh.ndim == 2:
            dist.all_reduce(grad, group=mesh.get_group(0))
        return grad, None


class GatherShards(Function):
    """A group's shards, joined along the first dimension."""

    @staticmethod
    def forward(ctx: Any, shard: Tensor, group: Any) -> Tensor:
        ctx.group = group
        whole = shard.new_empty(group.size() * len(shard), *shard.shape[1:])
        dist.all_gather(list(whole.chunk(group.size())), shard.contiguous(), group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        group = ctx.group
        return SumOverRanks.apply(grad, group).chunk(group.size())[group.rank()], None
