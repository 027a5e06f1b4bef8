"""Hooks, wrappers and adapters on a sharded layer are honoured, or refused by name."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, parametrize, prune

import switch_kernels as sk
from tests.distributed.comparison import (
    Scales,
    assert_same_gradients,
    assert_same_step,
    make_mesh,
    sharded_copy,
    sharded_layer,
)
from tests.support.layers import make_layer

pytestmark = pytest.mark.xdist_group("ranks")


def hook_output(module):
    module.register_forward_hook(lambda module, args, out: 2 * out)
    return module


def hook_input(module):
    module.register_forward_pre_hook(lambda module, args: (args[0].tanh(), *args[1:]))
    return module


def hook_gradient(module):
    module.register_full_backward_pre_hook(lambda module, grads: (3 * grads[0],))
    return module


def replace_forward(module):
    module.forward = lambda *args: -type(module).forward(module, *args)
    return module


def recompute(module):
    return checkpoint_wrapper(module)


def recompute_reentrant(module):
    return checkpoint_wrapper(module, CheckpointImpl.REENTRANT)


def squash_weight(module):
    name = next(module.named_parameters())[0]
    return parametrize.register_parametrization(module, name, nn.Tanh())


def prune_weight(router):
    return prune.l1_unstructured(router, "weight", 0.5)


def normalise_weight(router):
    return parametrizations.spectral_norm(router)


def replace_router(router):
    return nn.Sequential(nn.Linear(16, 3), nn.Tanh(), nn.Linear(3, 4))


def replace_experts(experts):
    return Scales(4)


def honours(part, edit, before):
    whole = make_layer("cpu", top_k=2, aux_loss_weight=1.0)
    sharded = copy.deepcopy(whole) if before else sharded_copy(whole)
    for layer in (whole, sharded):
        torch.manual_seed(1)
        setattr(layer, part, edit(getattr(layer, part)))
    if before:
        sk.distributed.shard_experts(sharded, make_mesh())
    for _ in range(2):
        assert_same_step(sharded, whole)


@pytest.mark.filterwarnings("ignore:.*REENTRANT")
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("part", ["router", "experts"])
@pytest.mark.parametrize(
    "edit",
    [hook_output, hook_input, hook_gradient, replace_forward, recompute, recompute_reentrant],
)
def test_hooks_and_wrappers_before_or_after_sharding(ranks, part, edit, before):
    ranks[2].run(honours, part, edit, before)


NEW_TENSORS = [
    ("router", squash_weight, "router.parametrizations.weight.original"),
    ("router", prune_weight, "router.weight_mask"),
    ("router", replace_router, "router.0.weight"),
    ("experts", squash_weight, "experts.parametrizations.w_in.original"),
    ("experts", replace_experts, "experts.scale"),
]


@pytest.mark.parametrize(
    ("part", "edit"), [*(case[:2] for case in NEW_TENSORS), ("router", normalise_weight)]
)
def test_new_parameters_before_sharding(ranks, part, edit):
    ranks[2].run(honours, part, edit, True)


def refuses(part, edit, name):
    layer = sharded_layer()
    setattr(layer, part, edit(getattr(layer, part)))
    with pytest.raises(ValueError, match=f"{name} was added after shard_experts"):
        layer(torch.randn(4, 16))


def prune_sharded_weight(router):
    return prune.identity(router, "weight")


def replace_by_fsdp_unit(experts):
    return fully_shard(Scales(4), mesh=make_mesh())


@pytest.mark.parametrize(
    ("part", "edit", "name"),
    [
        *(case for case in NEW_TENSORS if case[1] is not prune_weight),
        ("router", prune_sharded_weight, "router.weight_mask"),
        ("experts", replace_by_fsdp_unit, "experts.scale"),
    ],
)
def test_new_parameters_after_sharding_are_refused(ranks, part, edit, name):
    ranks[2].run(refuses, part, edit, name)


def lora():
    import peft

    def adapt(layer, name):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=3, target_parameters=[name], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, layer)

    whole = make_layer("cpu", aux_loss_weight=1.0)
    sharded = sk.distributed.shard_experts(
        adapt(copy.deepcopy(whole), "router.weight"), make_mesh()
    )
    adapt(whole, "router.weight")
    for _ in range(2):
        assert_same_step(sharded, whole)
    with pytest.raises(ValueError, match=r"experts.lora_A.default.weight must be \[4, "):
        sk.distributed.shard_experts(adapt(make_layer("cpu"), "experts.w_in"), make_mesh())


def test_a_peft_adapter(ranks):
    ranks[2].run(lora)


def hook_on_one_rank():
    whole, seen = make_layer("cpu"), []
    sharded = sharded_copy(whole)
    if dist.get_rank() == 0:
        sharded.router.register_forward_hook(lambda _, args, out: seen.append(out.shape[-1]))
        sharded.experts.register_forward_hook(lambda _, args, out: seen.append(len(args[1])))
    assert_same_step(sharded, whole)
    assert seen == ([4, 2] if dist.get_rank() == 0 else [])
    x = torch.randn(5, 16)
    torch.testing.assert_close(sharded.router(x), whole.router(x))


def test_a_hook_on_one_rank_sees_all_logits_and_its_own_experts(ranks):
    ranks[2].run(hook_on_one_rank)


class SkipsWhenIdle(Scales):
    def forward(self, rows, offsets):
        return super().forward(rows, offsets) if offsets[-1] else torch.zeros_like(rows)


def idle_experts():
    whole = sk.SwitchLayer(16, 8, 4, router_bias=True, experts=SkipsWhenIdle(4))
    whole.router.bias.data[0] = 8
    assert_same_step(sharded_copy(whole, make_mesh(dp=2, ep=2)), whole, (0, 0, 5, 3))


def test_custom_experts_that_use_nothing_when_idle(ranks):
    ranks[4].run(idle_experts)


def subclass():
    class Scaled(sk.SwitchLayer):
        def forward(self, x):
            return self.factor * super().forward(x).output

    whole, x = Scaled(16, 8, 4, capacity_factor=None, experts=Scales(4)), torch.randn(2, 9, 16)
    whole.factor = nn.Parameter(torch.rand(16))
    sharded = fully_shard(sharded_copy(whole), mesh=make_mesh())
    whole(x).square().mean().backward()
    sharded(x[dist.get_rank()]).square().mean().backward()
    assert_same_gradients(sharded, whole)


def test_a_subclass_leaves_its_own_parameters_to_fsdp(ranks):
    ranks[2].run(subclass)


def refusals():
    shard = functools.partial(sk.distributed.shard_experts, mesh=make_mesh())
    pruned = sk.SwitchLayer(4, 4, 4)
    prune.identity(pruned.experts, "w_in")
    for layer, message in (
        (sk.SwitchLayer(4, 4, 3), "multiple of the 2 ranks .* got 3"),
        (sk.SwitchLayer(4, 4, 4, group_size=2), "group_size must be None"),
        (sk.SwitchLayer(4, 4, 4, experts=Scales(3)), r"experts.scale must be \[4, "),
        (pruned, "no buffers.*experts.w_in_mask"),
        (fully_shard(sk.SwitchLayer(4, 4, 4), mesh=make_mesh()), "already sharded"),
        (sharded_layer(), "already sharded"),
    ):
        with pytest.raises(ValueError, match=message):
            shard(layer)
    layer = sharded_layer()
    with pytest.raises(TypeError, match="set_all_reduce_hook does not apply"):
        layer.experts.set_all_reduce_hook(print)
    layer.group_size = 2
    with pytest.raises(ValueError, match="group_size must be None"):
        layer(torch.randn(4, 16))


def test_refusals(ranks):
    ranks[2].run(refusals)
