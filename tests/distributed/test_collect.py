"""`SwitchMLP` and `collect` under DDP, FSDP2 and `shard_experts`, on two processes."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import switch_kernels as sk
from tests.distributed.comparison import assert_same_gradients, make_mesh
from tests.nn.stacks import WIDTH, collected_loss, make_batch
from tests.support.emulator import emulated_gpu

pytestmark = pytest.mark.xdist_group("ranks")


def make_model():
    """Each block ends in its layer, so that nothing but the layer's output leads into a unit."""
    options = {"capacity_factor": 1.0, "group_size": 16, "aux_loss_weight": 0.5, "z_loss_weight": 1}
    blocks = [(nn.Linear(WIDTH, WIDTH), sk.SwitchMLP(WIDTH, 32, 4, **options)) for _ in range(2)]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks))


def two_steps(model, twin, joined):
    """The twin takes both ranks' batches: as one if the router's loss covers all ranks."""
    for _ in range(2):
        batches = make_batch(), make_batch(lengths=(2, 7))
        collected_loss(model, *batches[dist.get_rank()]).backward()
        if joined:
            batches = [[torch.cat(parts) for parts in zip(*batches, strict=True)]]
        (sum(collected_loss(twin, *batch) for batch in batches) / len(batches)).backward()
        assert_same_gradients(model, twin)


def under_ddp(options):
    twin = make_model()
    model = nn.Sequential(*map(checkpoint_wrapper, copy.deepcopy(twin)))
    two_steps(nn.parallel.DistributedDataParallel(model, **options), twin, joined=False)


def sharded(twin, experts, wrapping):
    model, mesh = copy.deepcopy(twin), make_mesh()
    for index, block in enumerate(model):
        if experts:
            block[1].group_size = None  # each rank's tokens are a group anyway
            sk.distributed.shard_experts(block[1], mesh)
        if wrapping == "checkpoint inside":
            model[index] = block = checkpoint_wrapper(block)
        fully_shard(block, mesh=mesh)
        if wrapping == "compiled":
            block.compile(backend="aot_eager")
        if wrapping == "checkpoint outside":
            model[index] = checkpoint_wrapper(block)
    return fully_shard(model, mesh=mesh)


def under_fsdp(experts, wrapping):
    twin = make_model()
    two_steps(sharded(twin, experts, wrapping), twin, joined=experts)


def kernels_under_fsdp():
    with emulated_gpu():
        under_fsdp(False, "checkpoint inside")


def only_the_routers_loss_under_fsdp():
    with sk.collect() as routed:
        sharded(make_model(), False, None)(make_batch()[0])
    with pytest.raises(RuntimeError, match=r"add routed\.loss to the task loss"):
        routed.loss.backward()


@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
def test_ddp(ranks, option):
    ranks[2].run(under_ddp, {option: True} if option else {})


@pytest.mark.parametrize("wrapping", [None, "checkpoint inside", "checkpoint outside"])
@pytest.mark.parametrize("experts", [False, True])
def test_fsdp(ranks, experts, wrapping):
    ranks[2].run(under_fsdp, experts, wrapping)


def test_compiled_blocks_under_fsdp(ranks):
    ranks[2].run(under_fsdp, False, "compiled")


def test_the_routers_loss_alone_is_refused_under_fsdp(ranks):
    ranks[2].run(only_the_routers_loss_under_fsdp)


def test_the_kernels_under_fsdp(ranks):
    ranks[2].run(kernels_under_fsdp)
