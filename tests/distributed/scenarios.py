"""What each rank runs. The expected values come from one process on the joined batch."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import switch_kernels as sk
from tests.support import oracle
from tests.support.emulator import emulated_gpu
from tests.support.layers import make_layer


def make_mesh(shape=None):
    shape = shape or (dist.get_world_size(),)
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "expert")[-len(shape) :])


def target(emulated):
    return emulated_gpu() if emulated else contextlib.nullcontext()


def assert_same_gradients(sharded, whole, tolerance=1e-4):
    for (name, ours), theirs in zip(sharded.named_parameters(), whole.parameters(), strict=True):
        grad = ours.grad.full_tensor() if hasattr(ours, "device_mesh") else ours.grad
        oracle.assert_close(grad, theirs.grad, tolerance, name, floor=1e-3)


def layer_matches_one_process(tokens, options, training=True, collapse=False, emulated=False):
    """Shorter batches are padded and masked for the single process."""
    rank, size, longest = dist.get_rank(), dist.get_world_size(), max(*tokens, 1)
    options = {"router_bias": True, "z_loss_weight": 0.1, "aux_loss_weight": 1.0, **options}
    whole = make_layer("cpu", **options).train(training)
    if collapse:
        whole.router.bias.data[0] = 8
    sharded = sk.distributed.shard_experts(copy.deepcopy(whole), make_mesh())
    whole.group_size = longest
    x = torch.randn(size, longest, 16, requires_grad=True)
    mask = (torch.arange(longest) < torch.tensor(tokens)[:, None]) & (
        torch.rand(size, longest) > 0.1
    )
    weights = torch.arange(1.0, size + 1)  # the ranks weigh the layer's loss differently
    expected = whole(x, mask)
    (expected.output.square().sum() / size + weights.mean() * expected.loss).backward()

    mine = (rank, slice(tokens[rank]))
    local = x[mine].detach().requires_grad_(tokens[rank] > 0)
    with target(emulated):
        output, loss, routing = sharded(local, mask[mine])
        (output.square().sum() + weights[rank] * loss).backward()
    assert routing.capacity == expected.routing.capacity
    assert torch.equal(routing.expert, expected.routing.expert.view(size, -1)[mine])
    oracle.assert_close(output, expected.output[mine], 1e-4, "output")
    oracle.assert_close(loss, expected.loss, 1e-4, "loss")
    if tokens[rank]:
        oracle.assert_close(local.grad, size * x.grad[mine], 1e-4, "grad of x")
    assert_same_gradients(sharded, whole)


class Model(nn.Module):
    def __init__(self, saving=False, **options):
        super().__init__()
        self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 4)
        self.layer, self.saving = make_layer("cpu", activation="gelu", **options), saving

    def forward(self, x):
        h = self.before(x)
        out = checkpoint(self.layer, h, use_reentrant=False) if self.saving else self.layer(h)
        return self.after(h + out.output).float().square().mean() + out.loss


def trains_like_one_process_under_fsdp(shape, bf16, wrap_layer=False, saving=False):
    mesh, whole = make_mesh(shape), Model(saving, capacity_factor=1.0)
    sharded = copy.deepcopy(whole)
    whole.layer.group_size = 12
    policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
    assert sk.distributed.shard_experts(sharded.layer, mesh) is sharded.layer
    for module in (sharded.layer, sharded) if wrap_layer else (sharded,):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert len(sharded.layer.experts.w_in.to_local()) == 4 // shape[-1]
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


class Scales(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(experts, 16))

    def forward(self, rows, offsets):
        expert = torch.searchsorted(offsets, torch.arange(len(rows)), right=True)
        return rows * self.scale[expert.clamp(max=len(offsets) - 1)]


def custom_experts_and_subclasses():
    class Scaled(sk.SwitchLayer):
        def forward(self, x):
            return self.factor * super().forward(x).output

    whole, x = Scaled(16, 8, 4, capacity_factor=None, experts=Scales(4)), torch.randn(2, 9, 16)
    whole.factor, mesh = nn.Parameter(torch.rand(16)), make_mesh()
    sharded = fully_shard(sk.distributed.shard_experts(copy.deepcopy(whole), mesh), mesh=mesh)
    whole(x).square().mean().backward()
    sharded(x[dist.get_rank()]).square().mean().backward()
    assert_same_gradients(sharded, whole)


class HostReads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += func.__name__ in ("item", "tolist", "__int__", "__bool__", "__index__", "cpu")
        return func(*args, **(kwargs or {}))


def only_the_documented_host_reads():
    for options, expected in (({"capacity": 3}, 0), ({}, 1), ({"capacity_factor": None}, 1)):
        layer = sk.distributed.shard_experts(make_layer("cpu", **options), make_mesh())
        with emulated_gpu(), HostReads() as reads:
            layer(torch.randn(8, 16))
        assert reads.count == expected


def replicas_agree_and_experts_differ(shape, meta, same_seed):
    torch.manual_seed(0 if same_seed else dist.get_rank())
    mesh, layer = make_mesh(shape), sk.SwitchLayer(8, 8, 4, device="meta" if meta else "cpu")
    sk.distributed.shard_experts(layer, mesh)
    if meta:
        assert all(parameter.is_meta for parameter in layer.parameters())
        layer.to_empty(device="cpu").reset_parameters()
    for parameter in layer.parameters():
        assert parameter.to_local().untyped_storage().nbytes() == 4 * parameter.numel() // shape[-1]
        whole = parameter.full_tensor().detach()
        assert len(whole.unique(dim=0)) == 4
        assert whole.abs().max() < 0.23
        first = whole.clone()
        dist.broadcast(first, 0)
        assert torch.equal(whole, first)
    assert layer(torch.randn(5, 8)).output.isfinite().all()


def save(folder):
    layer = sk.distributed.shard_experts(make_layer("cpu"), make_mesh())
    dcp.save(layer.state_dict(), checkpoint_id=folder)


def load(folder):
    expected, layer = make_layer("cpu"), make_layer("cpu")
    if dist.is_initialized():
        sk.distributed.shard_experts(layer, make_mesh())
    dcp.load(layer.state_dict(), checkpoint_id=folder)
    x = torch.randn(9, 16)
    torch.testing.assert_close(layer.eval()(x).output, expected.eval()(x).output)
    for ours, theirs in zip(layer.parameters(), expected.parameters(), strict=True):
        assert torch.equal(ours.full_tensor() if dist.is_initialized() else ours, theirs)


def refusals():
    mesh = make_mesh()
    for layer, where, message in (
        (sk.SwitchLayer(4, 4, 6), mesh, "multiple of the 4 ranks .* got 6"),
        (sk.SwitchLayer(4, 4, 4), make_mesh((2, 2))["expert"], "cover all 4 ranks"),
        (sk.SwitchLayer(4, 4, 4, group_size=2), mesh, "group_size must be None"),
        (sk.SwitchLayer(4, 4, 4, experts=Scales(3)), mesh, r"experts.scale must be \[4, "),
        (fully_shard(sk.SwitchLayer(4, 4, 4), mesh=mesh), mesh, "already sharded"),
    ):
        with pytest.raises(ValueError, match=message):
            sk.distributed.shard_experts(layer, where)
    model = Model()
    before = sk.distributed.shard_experts(model.layer, mesh).experts.w_in.to_local().clone()
    with pytest.raises(TypeError, match="would average different experts"):
        DistributedDataParallel(model)
    assert torch.equal(model.layer.experts.w_in.to_local(), before)


def sharding_after_ddp_is_refused():
    wrapped = DistributedDataParallel(Model())
    sk.distributed.shard_experts(wrapped.module.layer, make_mesh())
    with pytest.raises(TypeError, match="would average different experts"):
        wrapped(torch.randn(4, 16))


def unsharded_layer_under_ddp(emulated):
    whole, x = Model(), torch.randn(2, 12, 16)
    whole.layer.router.weight.data[1:] = 0  # leaves experts idle
    wrapped = DistributedDataParallel(copy.deepcopy(whole))
    for _ in range(2):
        ((whole(x[0]) + whole(x[1])) / 2).backward()
        with target(emulated):
            wrapped(x[dist.get_rank()]).backward()
    assert_same_gradients(wrapped, whole)


def patched_model_under_fsdp():
    from tests.hf.test_switch import make_batch, make_pair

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
