"""The router's jitter: its distribution, its gradients, and who sees it."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import switch_kernels as sk
from tests.support import oracle
from tests.support.layers import Recording, grads_of, make_layer
from tests.support.steps import BF16, FP16, FP32, check_step, name_of, read_noise, router_inputs


def test_jitter_reaches_the_router_alone(device):
    layer = sk.SwitchLayer(4, 8, 4, jitter=0.1, capacity=40, experts=Recording(), device=device)
    nn.init.eye_(layer.router.weight)
    x = torch.randn(40, 4).to(device)
    before = x.clone()
    routing = layer(x).routing
    assert torch.equal(x, before)
    assert torch.equal(layer.experts.rows[routing.slot], x)
    noise = routing.logits / x
    assert 0.899 < noise.min() < 0.92
    assert 1.08 < noise.max() < 1.101


@pytest.mark.parametrize(("tokens", "experts"), [(20, 4), (150, 20), (140, 70), (40, 130)])
@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP16, FP16), (FP32, BF16)], ids=str)
@pytest.mark.cpu
def test_backward_uses_the_noise_of_forward(device, tokens, experts, dtypes):
    x, weight = router_inputs((2, tokens // 2, 136), experts, device, *dtypes)
    mask = (torch.rand(x.shape[:-1]) > 0.2).to(device)
    x.detach()[~mask] = torch.nan
    check_step(x, weight, jitter=0.5, mask=mask)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.cpu
def test_a_small_jitter_is_not_rounded_to_the_tokens_dtype(device, dtype):
    check_step(*router_inputs((70, 16), 4, device, dtype), jitter=0.001)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_noise_is_uniform_and_independent(device, seed):
    noise, other = (read_noise((512, 128), device, 0.5, s).double() - 1 for s in (seed, seed + 2))
    bound = 5 / noise.numel() ** 0.5  # five standard deviations of a correlation
    quantiles = torch.linspace(-0.5, 0.5, noise.numel(), dtype=torch.float64)
    assert (noise.flatten().sort().values - quantiles).abs().max() < bound / 2
    assert 12 * (noise * other).mean().abs() < bound
    at_every_shift = torch.fft.ifft2(torch.fft.fft2(noise).abs() ** 2).real / noise.numel()
    assert 12 * at_every_shift.flatten()[1:].abs().max() < 1.2 * bound


@pytest.mark.cpu
def test_a_layers_dropout_is_independent_of_its_jitter(device):
    options = {"jitter": 0.5, "dropout": 0.5, "capacity_factor": None, "router_bias": True}
    layer = sk.SwitchLayer(16, 16, 16, device=device, **options)
    for weight in (layer.router.weight, *layer.experts.parameters()):
        weight.detach().copy_(torch.eye(16))
    layer.router.bias.detach()[0] = 2  # one expert takes all, so that each token's row is its index
    output, _, routing = layer(torch.ones(128, 16, device=device))
    noise, kept = (routing.logits - layer.router.bias).flatten(), (output != 0).flatten()
    assert torch.stack([noise, kept]).corrcoef()[0, 1].abs() < 5 / len(noise) ** 0.5


def test_each_call_draws_new_noise_from_torchs_generator(device):
    layer, x = make_layer(device, jitter=0.1), torch.randn(40, 16).to(device)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(torch.stack([layer(x).routing.logits for _ in range(2)]))
    assert torch.equal(*runs)
    assert not torch.equal(*runs[0])


@pytest.mark.kernels
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.cpu
def test_compiled_it_gives_the_eager_result_as_the_jitter_changes(device, backend):
    torch.compiler.reset()
    layer = make_layer(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens, layer.jitter in ((40, 0.5), (7, 0.25)):
        x, results = torch.randn(tokens, 16).to(device).requires_grad_(), []
        for run in (compiled, layer):
            torch.manual_seed(1)
            with torch._inductor.config.patch(fallback_random=True):
                results.append(grads_of(layer, x, run))
        for pair in zip(*results, strict=True):
            oracle.assert_close(*pair, 1e-4)


@pytest.mark.kernels
@pytest.mark.cpu
def test_compiled_and_checkpointed_each_call_keeps_its_own_noise(device):
    layer = sk.SwitchLayer(8, 8, 8, jitter=0.5, device=device)
    nn.init.eye_(layer.router.weight)

    @torch.compile(fullgraph=True)
    def twice(x):
        run = functools.partial(checkpoint, lambda x: layer(x).routing.logits, use_reentrant=False)
        return run(x), run(x)

    ones = torch.ones(40, 8, device=device, requires_grad=True)
    first, second = twice(ones)
    assert not torch.equal(first, second)
    oracle.assert_close(torch.autograd.grad((first + second).sum(), ones)[0], first + second, 1e-4)


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_new_noise(device):
    layer, x = make_layer(device, jitter=0.1), torch.randn(200, 16, device=device)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = layer(x).routing.logits
    graph.replay()
    first = logits.clone()
    graph.replay()
    assert not torch.equal(logits, first)
