"""A layer on a slice of a larger mesh."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import (
    PipelineStage,
    Schedule1F1B,
    ScheduleInterleavedZeroBubble,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import switch_kernels as sk
from tests.distributed.comparison import (
    assert_same_gradients,
    assert_same_step,
    make_mesh,
    sharded_copy,
)
from tests.support import oracle
from tests.support.layers import make_layer

pytestmark = pytest.mark.xdist_group("ranks")


def only_one_stage_runs(sizes, dims):
    """Any collective that left the slice would hang, since the other stage never joins it."""
    mesh = make_mesh(**sizes)
    if mesh.get_local_rank("pp") == 0:
        return
    for mode in ({}, {"capacity": 3}, {"capacity_factor": None}):
        whole = make_layer("cpu", top_k=2, balance_bias=True, z_loss_weight=0.1, **mode)
        sharded = sharded_copy(whole, mesh[dims], stages=mesh["pp"])
        routing, _ = assert_same_step(sharded, whole, (12, 7))
        sharded.rebalance(routing.counts)
        sharded.reset_parameters()


@pytest.mark.parametrize(
    ("sizes", "dims"),
    [
        ({"pp": 2, "ep": 2}, "ep"),
        ({"ep": 2, "pp": 2}, "ep"),
        ({"pp": 2, "dp": 2, "ep": 1}, ("dp", "ep")),
        ({"pp": 2, "dp": 1, "tp": 2, "ep": 1}, ("dp", "tp", "ep")),
    ],
    ids=str,
)
def test_every_collective_stays_in_the_slice(ranks, sizes, dims):
    ranks[4].run(only_one_stage_runs, sizes, dims)


class Block(nn.Module):
    """Hands the routers' running loss on to the next stage, beside the tokens."""

    def __init__(self):
        super().__init__()
        self.dense = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 16))
        self.layer = make_layer("cpu", top_k=2, capacity=5, aux_loss_weight=1.0)

    def forward(self, x, losses):
        output, loss, _ = self.layer(self.dense(x), residual=x)
        return output, losses + loss


def total_loss(outputs, wanted):
    return (outputs[0] - wanted).square().mean() + outputs[1].mean()


def trains_in_a_pipeline(zero_bubble):
    mesh, count = make_mesh(pp=2, ep=2), 4 if zero_bubble else 2
    stage, rank = mesh.get_coordinate()
    whole, stages = [Block() for _ in range(count)], []
    for index in range(stage, count, 2):
        block = copy.deepcopy(whole[index])
        sk.distributed.shard_experts(block.layer, mesh["ep"], stages=mesh["pp"])
        fully_shard(block, mesh=mesh["ep"])
        stages.append(PipelineStage(block, index, count, "cpu", group=mesh.get_group("pp")))
    if zero_bubble:
        schedule = ScheduleInterleavedZeroBubble(stages, 4, total_loss)
    else:
        schedule = Schedule1F1B(stages[0], 4, total_loss)

    x, wanted = torch.randn(2, 4, 2, 12, 16)  # each is [micro-batch, rank, token, width]
    for micro_batch in range(4):
        outputs = x[micro_batch], torch.zeros(1)
        for block in whole:
            block.layer.group_size = 12
            outputs = block(*outputs)
        (total_loss(outputs, wanted[micro_batch]) / 4).backward()
    if stage == 0:
        schedule.step(x[:, rank], torch.zeros(4))
    else:
        schedule.step(target=wanted[:, rank])
    for part in stages:
        assert_same_gradients(part.submod, whole[part.stage_index])


@pytest.mark.parametrize("zero_bubble", [False, True])
def test_pipelining(ranks, zero_bubble):
    if zero_bubble and torch.__version__ < "2.14":
        pytest.skip("torch 2.11 cannot split the backward pass of any Python autograd Function")
    ranks[4].run(trains_in_a_pipeline, zero_bubble)


def trains_beside_tensor_parallelism(as_copies):
    mesh, whole = make_mesh(tp=2, ep=2), Block()
    whole.dense.requires_grad_(False)
    sharded, rank = copy.deepcopy(whole), mesh.get_local_rank("ep")
    parallelize_module(sharded.dense, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if mesh.get_local_rank("tp"):
        sharded.layer.reset_parameters()  # the first copy's weights must win
    if as_copies:
        sk.distributed.shard_experts(sharded.layer, mesh["ep"], copies=mesh["tp"])
    else:
        sk.distributed.shard_experts(sharded.layer, mesh)
    whole.layer.group_size = 12
    optimizers = [torch.optim.SGD(m.layer.parameters(), 0.1) for m in (whole, sharded)]
    for x in torch.randn(3, 2, 12, 16, generator=torch.Generator().manual_seed(1)):
        expected, outputs = whole(x, torch.zeros(1)), sharded(x[rank], torch.zeros(1))
        oracle.assert_close(outputs[0], expected[0][rank], 1e-4)
        for result in (expected, outputs):
            total_loss(result, 0).backward()
        assert_same_gradients(sharded.layer, whole.layer)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("as_copies", [True, False])
def test_tensor_parallelism(ranks, as_copies):
    ranks[4].run(trains_beside_tensor_parallelism, as_copies)


def copies_differ(options, good_steps):
    mesh, x = make_mesh(tp=2, ep=2), torch.randn(8, 16)
    layer = sharded_copy(make_layer("cpu", **options), mesh["ep"], copies=mesh["tp"])
    for _ in range(good_steps):
        layer(x)
    if dist.get_rank() == 3:
        torch.manual_seed(1)
        x = x if options else torch.randn(8, 16)
    with pytest.raises(RuntimeError, match="would drift apart"):
        layer(x)


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("options", [{}, {"jitter": 0.1}, {"dropout": 0.5}], ids=str)
def test_copies_with_other_tokens_or_noise_raise_on_every_rank(ranks, options, good_steps):
    ranks[4].run(copies_differ, options, good_steps)


def refuses_what_is_left_out():
    mesh, layer = make_mesh(pp=2, ep=2), make_layer("cpu")
    with pytest.raises(ValueError, match=r"cover all 4 ranks, got 2.*stages=.*copies="):
        sk.distributed.shard_experts(layer, mesh["ep"])
    with pytest.raises(ValueError, match="share no dimension"):
        sk.distributed.shard_experts(layer, mesh["ep"], stages=mesh["ep"])
    with pytest.raises(TypeError, match="stages must be a DeviceMesh, got str"):
        sk.distributed.shard_experts(layer, mesh["ep"], stages="pp")


def test_a_slice_must_say_what_the_other_ranks_hold(ranks):
    ranks[4].run(refuses_what_is_left_out)
