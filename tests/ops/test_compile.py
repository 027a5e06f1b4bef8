"""`torch.compile` of the functions and the layer."""

import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.ffn import ffn_inputs, packed, random_choices
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, FP32, name_of, router_inputs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_all_close(actual, expected, tolerance=1e-4):
    for pair in zip(actual, expected, strict=True):
        oracle.assert_close(*pair, tolerance)


@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 1.4},
        {"capacity_factor": None},
        {
            "top_k": 2,
            "score": "sigmoid",
            "normalize": True,
            "balance_bias": True,
            "expert_bias": True,
        },
    ],
    ids=name_of,
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_the_layer_is_one_graph_for_any_token_count_and_routing(device, options):
    layer = make_layer(device, **options)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (torch.randn(40, 16), torch.randn(7, 16), torch.ones(90, 16)):
        x = x.to(device).requires_grad_()
        assert_all_close(grads_of(layer, x, compiled), grads_of(layer, x))
        assert compiled(x).routing.capacity == layer(x).routing.capacity


@pytest.mark.cpu
def test_the_functions_with_every_option(device):
    def step(x, weight, bias, mask, factor):
        options = {"capacity_factor": factor, "mask": mask, "group_size": 10, "priority": "gate"}
        buffer, routing = sk.route_and_dispatch(x, weight, bias, **options)
        other = sk.route_logits(x, mask=mask)
        y = sk.combine(buffer.sin(), routing, x) + sk.combine(sk.dispatch(x, other), other)
        return y.square().sum() + routing.aux_loss + other.z_loss + routing.drop_rate

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for batch, factor in ((3, 1.4), (5, 0.9)):
        inputs = (
            *router_inputs((batch, 10, 8), 4, device),
            torch.randn(4).to(device).requires_grad_(),
        )
        mask = (torch.rand(batch, 10) > 0.2).to(device)
        losses = [run(*inputs, mask, factor) for run in (compiled, step)]
        assert_all_close(*((loss, *torch.autograd.grad(loss, inputs)) for loss in losses))


@pytest.mark.parametrize("top_k", [1, 3])
@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.cpu
def test_a_callers_choices_and_the_fused_experts_for_any_token_count(device, top_k):
    def step(expert, gate, inputs):
        routing = packed(expert, gate, 4, capacity_factor=0.9)
        return sk.expert_ffn(routing=routing, activation="swiglu", **inputs).square().sum()

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for tokens in (40, 7, 90):
        inputs = ffn_inputs((tokens, 16), 24, 4, device, FP32, "swiglu", bias=True)
        choices = random_choices((tokens,), 4, top_k, device)
        for tensor in (inputs["x"], *choices):
            torch._dynamo.mark_dynamic(tensor, 0)
        losses = [run(*choices, inputs) for run in (compiled, step)]
        trained = [choices[1], *inputs.values()]
        assert_all_close(*((loss, *torch.autograd.grad(loss, trained)) for loss in losses))


@pytest.mark.kernels
@pytest.mark.cpu
def test_a_compiled_layer_follows_each_change(device):
    layer = make_layer(device, dropout=0.1, balance_bias=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x = torch.randn(40, 16).to(device).requires_grad_()

    def step(run):
        torch.manual_seed(1)
        return grads_of(layer, x, run)

    before = step(compiled)
    layer.rebalance(torch.arange(4), rate=0.5)
    assert_all_close(step(compiled), step(layer))
    layer.capacity_factor, layer.aux_loss_weight, layer.experts.dropout = 0.5, 0.5, 0.5
    assert_all_close(step(compiled), step(layer))
    assert not torch.equal(step(compiled)[0], before[0])


@pytest.mark.kernels
def test_inductor_under_autocast(device):
    layer = make_layer(device, activation="swiglu", router_bias=True, z_loss_weight=0.1)
    x = torch.randn(2, 20, 16).to(device).requires_grad_()
    run = torch.autocast(device.type, BF16)(lambda x: layer(x, residual=x))
    compiled = torch.compile(run, fullgraph=True)
    assert_all_close(grads_of(layer, x, compiled), grads_of(layer, x, run), 2e-2)
