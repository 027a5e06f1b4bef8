"""A router or experts that are anything but plain give what calling them gives."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, parametrize, prune

from tests.support import oracle
from tests.support.emulator import emulated_gpu
from tests.support.layers import make_layer

WEIGHTS = {"router": "weight", "experts": "w_in"}


def forward_hook(module, weight):
    module.register_forward_hook(lambda module, args, output: 2 * output)


def forward_pre_hook(module, weight):
    module.register_forward_pre_hook(lambda module, args: (-args[0], *args[1:]))


def backward_hook(module, weight):
    module.register_full_backward_hook(lambda _, grads, __: (3 * grads[0], *grads[1:]))


def backward_pre_hook(module, weight):
    module.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],))


def replaced_forward(module, weight):
    forward = module.forward
    module.forward = lambda *args: 2 * forward(*args)


def subclassed(module, weight):
    class Doubled(type(module)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    module.__class__ = Doubled


def pruned(module, weight):
    prune.l1_unstructured(module, weight, 0.5)
    getattr(module, f"{weight}_orig").detach().neg_()  # as an optimizer's step would change it


def hooked_spectral_norm(module, weight):
    nn.utils.spectral_norm(module, weight)


def parametrized_spectral_norm(module, weight):
    parametrizations.spectral_norm(module, weight)


def parametrized(module, weight):
    parametrize.register_parametrization(module, weight, nn.Softplus())


EDITS = [
    *(forward_hook, forward_pre_hook, backward_hook, backward_pre_hook, replaced_forward),
    *(subclassed, pruned, hooked_spectral_norm, parametrized_spectral_norm, parametrized),
]


def make(device, **options):
    """In eval mode, where a spectral norm does not move between calls."""
    layer = make_layer(device, activation="gelu", eval_capacity_factor=1.0, **options).eval()
    return layer, torch.randn(40, 16).to(device).requires_grad_()


def by_calling(layer, x, **options):
    """Calls the two modules, and leaves the rest to the oracle."""
    logits = layer.router(x).cpu().double()
    routing = oracle.route(logits, capacity_factor=1.0, layout="packed", **options)
    offsets = torch.tensor(routing.offsets, dtype=torch.int32, device=x.device)
    out = layer.experts(oracle.dispatch(x.cpu(), routing).to(x), offsets)
    return oracle.combine(out.cpu().double(), routing), 0.01 * routing.aux_loss


def results_of(layer, x, output, loss):
    (output.square().sum() + 100 * loss).backward()
    trained = [x, *(p for p in layer.parameters() if p.requires_grad and not p.is_meta)]
    grads = [getattr(t.grad, "full_tensor", t.grad.clone)() for t in trained]
    x.grad = None
    layer.zero_grad()
    return [output, loss, *grads]


def assert_as_called(layer, x, **options):
    actual = results_of(layer, x, *layer(x)[:2])
    expected = results_of(layer, x, *by_calling(layer, x, **options))
    for pair in zip(actual, expected, strict=True):
        oracle.assert_close(*pair, 1e-4)
    return actual


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("part", WEIGHTS)
def test_an_edit_after_the_first_call(device, part, edit):
    layer, x = make(device)
    before = results_of(layer, x, *layer(x)[:2])
    edit(getattr(layer, part), WEIGHTS[part])
    after = assert_as_called(layer.eval(), x)
    assert not torch.allclose(after[2], before[2], rtol=0.01)


def test_a_global_hook_sees_both_modules(device):
    layer, x = make(device)
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(x)
    assert seen == [layer.router, layer.experts, layer]


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.cpu
def test_a_replaced_router(device, top_k):
    layer, x = make(device, top_k=top_k)
    layer.router = nn.Sequential(nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 4)).to(device)
    assert_as_called(layer, x, top_k=top_k)


def test_a_replaced_router_must_score_every_expert():
    layer, x = make("cpu")
    layer.router = nn.Linear(16, 3)
    with pytest.raises(ValueError, match="router"):
        layer(x)


def test_nan_in_padding_does_not_reach_a_called_router(device):
    layer, x = make(device)
    layer.router = nn.Linear(16, 4, device=device)
    mask = (torch.rand(40) > 0.3).to(device)
    x.detach()[~mask] = torch.nan
    assert all(t.isfinite().all() for t in results_of(layer, x, *layer(x, mask)[:2]))


def test_a_called_router_alone_sees_the_jitter(device):
    layer, x = make(device, jitter=0.1, capacity=40)
    seen = []
    for module in (layer.router, layer.experts):
        module.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    routing = layer.train()(x).routing
    assert 0.09 < (seen[0] / x - 1).abs().max() < 0.101
    assert torch.equal(seen[1][routing.slot], x)


@pytest.mark.parametrize("targets", [["router.weight"], ["experts.w_in", "experts.w_out"]], ids=str)
@pytest.mark.cpu
def test_a_peft_adapter_trains_and_the_choice_bias_still_counts(device, targets):
    import peft

    layer, x = make(device, balance_bias=True)
    bias = layer.router.choice_bias.copy_(torch.tensor([0.3, 0, -0.3, 0]))
    before = layer(x).output
    config = peft.LoraConfig(
        r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
    )
    peft.inject_adapter_in_model(config, layer)
    output, _, _, *adapter_grads = assert_as_called(layer, x, choice_bias=bias)
    assert not torch.allclose(output, before, rtol=0.01)
    assert len(adapter_grads) == 2 * len(targets)
    assert all(grad.any() for grad in adapter_grads)


@pytest.mark.parametrize("part", WEIGHTS)
@pytest.mark.cpu
def test_an_offloaded_module(device, part):
    from accelerate import cpu_offload

    layer, x = make(device)
    before = layer(x).output
    cpu_offload(getattr(layer, part), device)
    assert getattr(getattr(layer, part), WEIGHTS[part]).is_meta
    with torch.no_grad():
        oracle.assert_close(layer(x).output, before, 1e-4)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("part", WEIGHTS)
@pytest.mark.parametrize("implementation", [contextlib.nullcontext, emulated_gpu])
def test_a_fully_sharded_module(one_rank, implementation, part):
    layer, x = make("cpu")
    before = results_of(layer, x, *layer(x)[:2])
    fully_shard(getattr(layer, part), mesh=one_rank)
    with implementation():
        after = results_of(layer, x, *layer(x)[:2])
    for pair in zip(after, before, strict=True):
        oracle.assert_close(*pair, 1e-4)
