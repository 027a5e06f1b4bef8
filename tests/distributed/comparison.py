"""What the ranks share. Expected values come from one process on the joined batch."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import switch_kernels as sk
from tests.support import oracle
from tests.support.emulator import emulated_gpu
from tests.support.layers import make_layer


@functools.cache
def make_mesh(**sizes):
    """By default all ranks hold experts."""
    sizes = sizes or {"ep": dist.get_world_size()}
    return dist.init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def target(emulated):
    return emulated_gpu() if emulated else contextlib.nullcontext()


def sharded_layer(**options):
    return sk.distributed.shard_experts(make_layer("cpu", **options), make_mesh())


def sharded_copy(layer, mesh=None, **outside):
    return sk.distributed.shard_experts(copy.deepcopy(layer), mesh or make_mesh(), **outside)


def whole_of(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(sharded, whole, tolerance=1e-4, times=1):
    for (name, ours), theirs in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        if theirs.grad is None:
            assert ours.grad is None, name
            continue
        assert getattr(ours.grad, "placements", None) == getattr(ours, "placements", None), name
        oracle.assert_close(whole_of(ours.grad), times * theirs.grad, tolerance, name, floor=1e-3)


def assert_same_step(
    sharded, whole, tokens=None, run=None, around=contextlib.nullcontext, tolerance=1e-4
):
    """One step, with `tokens` for each rank of the layer's mesh. Returns both routings.

    Shorter batches are padded and masked for `whole`, which runs on the CPU. `run` stands in for
    the sharded layer, whose forward and backward passes happen inside `around()`.
    """
    members = sharded.mesh.mesh.flatten().tolist()
    rank, size, device = members.index(dist.get_rank()), len(members), sharded.mesh.device_type
    tokens = tokens or [12] * size
    whole.group_size = longest = max(*tokens, 1)
    x = torch.randn(size, longest, whole.d_model, requires_grad=True)
    real = torch.arange(longest) < torch.tensor(tokens)[:, None]
    mask = real & (torch.rand(size, longest) > 0.1)
    expected = whole(x, mask)
    # The ranks weigh the layer's loss by 1, 2, 3 and so on.
    (expected.output.float().square().sum() / size + (size + 1) / 2 * expected.loss).backward()

    mine = (rank, slice(tokens[rank]))
    local = x[mine].detach().to(device, copy=True).requires_grad_(tokens[rank] > 0)
    local_mask = mask[mine].to(device, copy=True)
    with around():
        output, loss, routing = (sharded if run is None else run)(local, local_mask)
        (output.float().square().sum() + (rank + 1) * loss).backward()
    assert routing.capacity == expected.routing.capacity
    assert torch.equal(routing.expert.cpu(), expected.routing.expert.unflatten(0, (size, -1))[mine])
    oracle.assert_close(output, expected.output[mine], tolerance, "output")
    oracle.assert_close(loss, expected.loss, 1e-4, "loss")
    if tokens[rank]:
        oracle.assert_close(local.grad, size * x.grad[mine], tolerance, "grad of x")
    assert_same_gradients(sharded, whole, tolerance)
    return routing, expected.routing


class Model(nn.Module):
    """Returns a loss. With `saving`, the layer is recomputed in backward."""

    def __init__(self, saving=False, **options):
        super().__init__()
        self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 4)
        self.layer, self.saving = make_layer("cpu", activation="gelu", **options), saving

    def forward(self, x):
        h = self.before(x)
        out = checkpoint(self.layer, h, use_reentrant=False) if self.saving else self.layer(h)
        return self.after(h + out.output).float().square().mean() + out.loss


class Scales(nn.Module):
    """Custom experts."""

    def __init__(self, experts):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(experts, 16))

    def forward(self, rows, offsets):
        expert = torch.searchsorted(offsets, torch.arange(len(rows)), right=True)
        return rows * self.scale[expert.clamp(max=len(offsets) - 1)]
