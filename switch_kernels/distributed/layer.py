"""The forward pass of a layer whose experts live on several ranks."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh

from switch_kernels import reference
from switch_kernels.distributed.collectives import Exchange, GatherShards, LocalShard, SumOverRanks
from switch_kernels.functional import combine, dispatch, route_logits
from switch_kernels.nn.layer import SwitchLayer, SwitchOutput
from switch_kernels.options import expert_capacity
from switch_kernels.routing import Routing

NO_DDP = (
    "DistributedDataParallel would average different experts together; after shard_experts, use "
    "fully_shard(model, mesh=mesh)"
)


class _WithoutHooks(nn.Module):
    """Calls the experts past FSDP's hooks, which would gather all of them on every rank."""

    def __init__(self, experts: nn.Module) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        return self.experts.forward(rows, offsets)


class ShardedSwitchLayer(SwitchLayer):
    """What `shard_experts` turns a layer into. The mesh's last dimension holds the experts."""

    mesh: DeviceMesh

    def _switch(self, x: Tensor, mask: Tensor | None, residual: Tensor | None) -> SwitchOutput:
        if nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None:
            raise TypeError(NO_DDP)  # it was wrapped before it was sharded
        group = self.mesh.get_group(self.mesh.ndim - 1)
        router, shards = self._local_shards(self.router), self._local_shards(self.experts)
        weight = GatherShards.apply(router["weight"], group)
        bias = GatherShards.apply(router["bias"], group) if "bias" in router else None
        buffer, routing = self._dispatch(x, weight, bias, mask=mask, **self._agreed_options(x))

        sent, received, local_expert = _plan_exchange(routing, group)
        rows = buffer.flatten(0, -2)
        anchors = (weight, *shards.values())
        arrived = Exchange.apply(rows, sent, received, sum(received), group, *anchors)
        done = self._run_local_experts(arrived, local_expert, shards)
        returned = Exchange.apply(done, received, sent, len(rows), group)
        return SwitchOutput(
            combine(returned, routing, residual), self._global_loss(routing), routing
        )

    def _local_shards(self, module: Any) -> dict[str, Tensor]:
        parameters = module.named_parameters()
        return {name: LocalShard.apply(p.to_local(), self.mesh) for name, p in parameters}

    def _agreed_options(self, x: Tensor) -> dict[str, Any]:
        """With a factor, the fullest rank sets C, so that none drops more than it would alone."""
        options = self._capacity_options()
        if options.get("capacity") is None:
            if options["capacity_factor"] is None:
                return {**options, "layout": "packed"}
            tokens = torch.tensor(x.numel() // self.d_model, device=x.device)
            dist.all_reduce(tokens, dist.ReduceOp.MAX)
            factor = options["capacity_factor"]
            options["capacity"] = expert_capacity(int(tokens), self.num_experts, factor)
        return options

    def _run_local_experts(self, rows: Tensor, expert: Tensor, shards: dict[str, Tensor]) -> Tensor:
        """Sorts rows from all ranks by `expert`, which is -1 for an unused one, and back."""
        local = torch.arange(self.num_experts // self.mesh.size(-1), device=rows.device)
        logits = torch.where(expert[:, None] == local, 0.0, -torch.inf)  # every gate is 1
        routing = route_logits(logits, mask=expert >= 0, capacity_factor=None, layout="packed")
        # FSDP's mixed precision narrows the input and not these shards, so follow the input.
        narrow = rows.dtype.itemsize == 2 and any(s.dtype != rows.dtype for s in shards.values())
        with torch.autocast(rows.device.type, rows.dtype) if narrow else contextlib.nullcontext():
            args = (dispatch(rows, routing), routing.offsets)
            named = {f"experts.{name}": shard for name, shard in shards.items()}
            out = torch.func.functional_call(_WithoutHooks(self.experts), named, args)
        return combine(out, routing)

    def _global_loss(self, routing: Routing) -> Tensor:
        counts = routing.counts.double()  # exact, so that one sum can carry all three
        local = torch.cat([counts, routing.prob_sum, (routing.z_loss * counts.sum())[None]])
        counts, prob_sum, z_sum = SumOverRanks.apply(local, None).split(
            [self.num_experts] * 2 + [1]
        )
        counts = counts.detach()
        z_loss = z_sum[0] / counts.sum().clamp(min=1)
        return self._loss(reference.aux_loss(counts, prob_sum), z_loss).to(routing.gate.dtype)


def _plan_exchange(routing: Routing, group: Any) -> tuple[list[int], list[int], Tensor]:
    """The rows sent to and received from each rank, and each received row's local expert."""
    ranks, kept = group.size(), routing.kept
    arriving = torch.empty_like(kept)  # by sender, then by local expert
    dist.all_to_all_single(arriving, kept, group=group)
    expert = torch.arange(len(kept), device=kept.device) % (len(kept) // ranks)
    if routing.capacity is not None:
        used = torch.arange(routing.capacity, device=kept.device) < arriving[:, None]
        sizes = [used.numel() // ranks] * ranks
        return sizes, sizes, torch.where(used, expert[:, None], -1).flatten()
    sent, received = torch.stack([kept, arriving]).view(2, ranks, -1).sum(2).tolist()
    return sent, received, expert.repeat_interleave(arriving, output_size=sum(received))
