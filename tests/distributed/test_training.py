"""A sharded layer beside FSDP, DDP and distributed checkpoints."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import switch_kernels as sk
from tests.distributed.comparison import (
    Model,
    assert_same_gradients,
    make_mesh,
    sharded_layer,
    target,
    whole_of,
)
from tests.support import oracle
from tests.support.layers import make_layer

pytestmark = pytest.mark.xdist_group("ranks")

MESHES = [{"ep": 2}, {"ep": 4}, {"dp": 2, "ep": 2}]
# Written on two ranks by version 0.1.0 with torch 2.11, from SwitchLayer(4, 6, 4, router_bias=True)
# and its SGD. Element i of each parameter is sin(i), and its momentum is -sin(i).
RELEASED = Path(__file__).with_name("released_checkpoint")


def under_fsdp(mesh, bf16=False, wrap_layer=False, saving=False):
    whole = Model(saving, capacity_factor=1.0)
    sharded = copy.deepcopy(whole)
    whole.layer.group_size = 12
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    assert sk.distributed.shard_experts(sharded.layer, mesh) is sharded.layer
    for module in (sharded.layer, sharded) if wrap_layer else (sharded,):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return sharded, whole


def trains(sizes, bf16, wrap_layer=False, saving=False):
    mesh = make_mesh(**sizes)
    sharded, whole = under_fsdp(mesh, bf16, wrap_layer, saving)
    assert len(sharded.layer.experts.w_in.to_local()) == 4 // sizes["ep"]
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-3, foreach=True) for m in (whole, sharded)]
    tolerance = 1e-2 if bf16 else 1e-4
    for _ in range(1 if bf16 else 3):
        for x in torch.randn(2, mesh.size(), 12, 16):  # two micro-batches
            with torch.autocast("cpu", enabled=bf16):
                loss = whole(x)
            loss.backward()
            sharded(x[dist.get_rank()]).backward()
        assert_same_gradients(sharded, whole, tolerance)
        norms = [nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (whole, sharded)]
        oracle.assert_close(norms[1].full_tensor(), norms[0], tolerance, "norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        oracle.assert_close(ours.full_tensor(), theirs, tolerance)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_fsdp(ranks, sizes, bf16):
    ranks[math.prod(sizes.values())].run(trains, sizes, bf16)


@pytest.mark.parametrize(("wrap_layer", "saving"), [(True, False), (False, True)])
def test_fsdp_around_the_layer_and_checkpointing(ranks, wrap_layer, saving):
    ranks[2].run(trains, MESHES[0], False, wrap_layer, saving)


def compiled_under_fsdp():
    torch.compiler.reset()
    whole, x = Model(capacity=4), torch.randn(2, 12, 16)
    sharded = copy.deepcopy(whole)
    whole.layer.group_size = 12
    sk.distributed.shard_experts(sharded.layer, make_mesh())
    sharded.layer.compile(backend="aot_eager", fullgraph=True)
    fully_shard(sharded, mesh=make_mesh())
    for _ in range(2):
        whole(x).backward()
        sharded(x[dist.get_rank()]).backward()
    assert_same_gradients(sharded, whole)


@pytest.mark.slow
def test_a_compiled_layer_under_fsdp(ranks):
    ranks[2].run(compiled_under_fsdp)


def with_fsdp_options(sizes, option, factor=None):
    mesh = make_mesh(**sizes)
    sharded, whole = under_fsdp(mesh)
    units = [module for module in sharded.modules() if isinstance(module, FSDPModule)]
    for unit in units:
        if option == "divide":
            unit.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
            unit.set_gradient_divide_factor(factor)
        elif option == "unshard":
            unit.unshard()
        else:
            unit.set_modules_to_forward_prefetch(units[1:])
    x = torch.randn(mesh.size(), 12, 16)
    whole(x).backward()
    sharded(x[dist.get_rank()]).backward()
    assert len(sharded.layer.experts.w_in.to_local()) == 4 // sizes["ep"]
    assert_same_gradients(sharded, whole, times=mesh.size() / (factor or mesh.size()))


@pytest.mark.parametrize(("sizes", "factor"), [(MESHES[0], 1), (MESHES[2], 3.0)], ids=str)
def test_the_gradient_divide_factor(ranks, sizes, factor):
    ranks[math.prod(sizes.values())].run(with_fsdp_options, sizes, "divide", factor)


@pytest.mark.parametrize("option", ["unshard", "prefetch"])
def test_fsdp_never_gathers_the_experts(ranks, option):
    ranks[2].run(with_fsdp_options, MESHES[0], option)


def replicas_agree_and_experts_differ(sizes, meta, same_seed):
    torch.manual_seed(0 if same_seed else dist.get_rank())
    layer = sk.SwitchLayer(8, 8, 4, balance_bias=True, device="meta" if meta else "cpu")
    if not meta:
        layer.router.choice_bias.fill_(dist.get_rank())
    sk.distributed.shard_experts(layer, make_mesh(**sizes))
    if meta:
        assert all(parameter.is_meta for parameter in layer.parameters())
        layer.to_empty(device="cpu").reset_parameters()
    for parameter in layer.parameters():
        assert parameter.to_local().untyped_storage().nbytes() * sizes["ep"] == parameter.nbytes
        whole = parameter.full_tensor().detach()
        assert len(whole.unique(dim=0)) == 4
        assert whole.abs().max() < 0.23
        first = whole.clone()
        dist.broadcast(first, 0)
        assert torch.equal(whole, first)
    assert not layer.router.choice_bias.any()
    assert layer(torch.randn(5, 8)).output.isfinite().all()


@pytest.mark.parametrize("same_seed", [True, False])
@pytest.mark.parametrize("meta", [True, False])
@pytest.mark.parametrize("sizes", MESHES[1:], ids=str)
def test_initialisation(ranks, sizes, meta, same_seed):
    ranks[4].run(replicas_agree_and_experts_differ, sizes, meta, same_seed)


SAVED = {"top_k": 2, "expert_bias": True, "balance_bias": True}


def save(folder):
    layer = sharded_layer(**SAVED)
    layer.router.choice_bias[1] = 0.5
    dcp.save(layer.state_dict(), checkpoint_id=folder)


def load(folder):
    expected, layer = make_layer("cpu", **SAVED), make_layer("cpu", **SAVED)
    expected.router.choice_bias[1] = 0.5
    if dist.is_initialized():
        sk.distributed.shard_experts(layer, make_mesh())
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    x = torch.randn(9, 16)
    torch.testing.assert_close(layer.eval()(x).output, expected.eval()(x).output)
    for name, tensor in expected.state_dict().items():
        assert torch.equal(whole_of(layer.state_dict()[name]), tensor)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_of_two_ranks_loads_on_one_and_four(ranks, tmp_path):
    ranks[2].run(save, tmp_path)
    load(tmp_path)
    ranks[4].run(load, tmp_path)


def load_released(sizes):
    layer = sk.SwitchLayer(4, 6, 4, router_bias=True)
    sk.distributed.shard_experts(layer, make_mesh(**sizes))
    optimizer = torch.optim.SGD(layer.parameters(), 0.0, momentum=0.9)
    weights, moments = get_state_dict(layer, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=RELEASED)
    set_state_dict(layer, optimizer, model_state_dict=weights, optim_state_dict=moments)
    for parameter in layer.parameters():
        expected = torch.arange(parameter.numel()).float().sin().view(parameter.shape)
        torch.testing.assert_close(parameter.full_tensor(), expected)
        momentum = optimizer.state[parameter]["momentum_buffer"]
        torch.testing.assert_close(momentum.full_tensor(), -expected)


@pytest.mark.parametrize("sizes", MESHES, ids=str)
def test_a_checkpoint_of_the_first_release_loads(ranks, sizes):
    ranks[math.prod(sizes.values())].run(load_released, sizes)


def ddp_is_refused():
    model, x = Model(), torch.randn(4, 16)
    before = sk.distributed.shard_experts(model.layer, make_mesh()).experts.w_in.to_local().clone()
    with pytest.raises(RuntimeError, match=r"DTensor|sharding strategy"):
        DistributedDataParallel(model)
    assert torch.equal(model.layer.experts.w_in.to_local(), before)
    late = DistributedDataParallel(Model())
    sk.distributed.shard_experts(late.module.layer, make_mesh())
    for wrapped in (DistributedDataParallel(model, init_sync=False), late):
        with pytest.raises(TypeError, match="would average different experts"):
            wrapped(x)
    assert not nn.modules.module._global_module_registration_hooks


def test_ddp_is_refused_without_a_global_hook(ranks):
    ranks[2].run(ddp_is_refused)


def unsharded_layer_under_ddp(emulated):
    whole, x = Model(), torch.randn(2, 12, 16)
    whole.layer.router.weight.data[1:] = 0  # leaves experts idle
    wrapped = DistributedDataParallel(copy.deepcopy(whole))
    for _ in range(2):
        ((whole(x[0]) + whole(x[1])) / 2).backward()
        with target(emulated):
            wrapped(x[dist.get_rank()]).backward()
    assert_same_gradients(wrapped, whole)


@pytest.mark.parametrize("emulated", [False, True])
def test_ddp_without_sharding(ranks, emulated):
    ranks[2].run(unsharded_layer_under_ddp, emulated)


def patched_model_under_fsdp():
    from tests.hf.switch_models import make_batch, make_pair

    (stock, patched), batch, mesh = make_pair(expert_capacity=10), make_batch(), make_mesh()
    for module in (*patched.encoder.block, *patched.decoder.block, patched):
        fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in (stock, patched)]
    for _ in range(3):
        losses = [model(**batch).loss for model in (stock, patched)]
        torch.testing.assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_patched_hugging_face_model_under_fsdp(ranks):
    ranks[2].run(patched_model_under_fsdp)
