"""`SwitchLayer`: its values, its options and its parameters."""

import copy
import math

import pytest
import torch
from torch import nn

import switch_kernels as sk
from tests.support import oracle
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, DTYPES, name_of


@pytest.mark.parametrize("activation", ["relu", "gelu", "swiglu"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_against_the_oracle(device, dtype, activation):
    options = {"capacity_factor": 1.0, "group_size": 20, "priority": "gate"}
    weights = {"aux_loss_weight": 0.5, "z_loss_weight": 0.25}
    layer = make_layer(device, dtype, activation=activation, router_bias=True, **weights, **options)
    x = torch.randn(2, 20, 16).to(device, dtype).requires_grad_()
    mask = (torch.rand(2, 20) > 0.1).to(device)
    output, loss, routing = layer(x, mask, residual=x)
    assert routing.drop_rate > 0
    grad = torch.randn_like(output)
    torch.autograd.backward([output, loss], [grad, None])

    inputs = [x, layer.router.weight, layer.experts.w_in, layer.experts.w_out, layer.router.bias]
    twins = [oracle.leaf(tensor) for tensor in inputs]
    y, expected = oracle.layer(*twins[:4], activation, twins[4], routing, mask=mask, **options)
    expected_loss = 0.5 * expected.aux_loss + 0.25 * expected.z_loss
    torch.autograd.backward([y + twins[0], expected_loss], [grad.cpu().double(), None])
    tolerance = oracle.tolerance(dtype)
    oracle.assert_close(output, y + twins[0], tolerance)
    oracle.assert_close(loss, expected_loss, 1e-4)
    for tensor, twin in zip(inputs, twins, strict=True):
        oracle.assert_close(tensor.grad, twin.grad, tolerance, floor=0.5)


def test_packed_agrees_with_padded_experts(device):
    layer, x = make_layer(device), torch.randn(50, 16).to(device).requires_grad_()

    def padded(x):
        buffer, routing = sk.route_and_dispatch(x, layer.router.weight)
        hidden = (buffer @ layer.experts.w_in.mT).relu()
        return sk.combine(hidden @ layer.experts.w_out.mT, routing), 0.01 * routing.aux_loss

    for actual, expected in zip(grads_of(layer, x), grads_of(layer, x, padded), strict=True):
        oracle.assert_close(actual, expected, 1e-4)


def test_eval_drops_nothing_and_ignores_the_rest_of_the_batch(device):
    layer = make_layer(device, capacity=1, group_size=8, jitter=0.5, dropout=0.5).eval()
    x = torch.randn(35, 16).to(device)
    output, _, routing = layer(x)
    assert routing.drop_rate == 0
    oracle.assert_close(torch.stack([layer(x[t]).output for t in (0, 34)]), output[[0, 34]], 1e-4)


def test_each_mode_has_its_capacity(device):
    x = torch.randn(16, 16).to(device)
    layer = make_layer(device, capacity=1, eval_capacity_factor=2.0)
    assert layer(x).routing.capacity == 1
    assert layer.eval()(x).routing.capacity == 8
    assert make_layer(device, capacity_factor=None)(x).routing.capacity is None


def test_the_loss_is_one_hundredth_for_uniform_routing(device):
    layer = sk.SwitchLayer(4, 8, 4, device=device)
    nn.init.eye_(layer.router.weight)
    assert layer(torch.eye(4, device=device)).loss.item() == pytest.approx(0.01)


def test_dropout_is_random_in_training_and_keeps_the_mean(device):
    layer, x = make_layer(device, dropout=0.5, capacity=400), torch.randn(16).to(device)
    outputs = layer(x.expand(400, 16)).output
    assert not torch.equal(outputs[0], outputs[1])
    oracle.assert_close(outputs.mean(0), layer.eval()(x).output, 0.2)


def test_idle_experts_get_zero_gradients(device):
    layer = make_layer(device, BF16)
    nn.init.zeros_(layer.router.weight)
    layer(torch.randn(10, 16).to(device, BF16)).output.sum().backward()
    for weight in layer.experts.parameters():
        assert weight.grad[0].any()
        assert not weight.grad[1:].any()


def test_counts_stay_exact_in_bf16(device):
    layer = make_layer(device).bfloat16()
    nn.init.zeros_(layer.router.weight)
    assert layer(torch.randn(257, 16).to(device, BF16)).routing.counts.tolist() == [257, 0, 0, 0]


def test_no_tokens(device):
    layer = make_layer(device)
    output, loss, *grads = grads_of(layer, torch.zeros(0, 3, 16, device=device).requires_grad_())
    assert (output.shape, loss.item()) == ((0, 3, 16), 0)
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize(("activation", "hidden"), [("relu", 128), ("swiglu", 256)])
def test_parameters_and_their_initialisation(activation, hidden):
    with torch.device("meta"):
        layer = sk.SwitchLayer(256, 128, 32, activation=activation, dtype=BF16)
        assert layer(torch.empty(3, 256, dtype=BF16)).output.shape == (3, 256)
    layer.to_empty(device="cpu").reset_parameters()
    assert {name: tuple(p.shape) for name, p in layer.state_dict().items()} == {
        "router.weight": (32, 256),
        "experts.w_in": (32, hidden, 256),
        "experts.w_out": (32, 256, 128),
    }
    for weight in layer.parameters():
        sigma = math.sqrt(0.1 / weight.shape[-1])
        assert weight.abs().max() <= 2.01 * sigma
        assert weight.float().std().item() == pytest.approx(0.88 * sigma, rel=0.03)
        assert not torch.equal(weight[0], weight[1])


def test_reset_parameters_reaches_custom_experts():
    layer = sk.SwitchLayer(4, 4, 2, experts=nn.ModuleList([nn.Linear(4, 4)]), router_bias=True)
    for parameter in layer.parameters():
        nn.init.constant_(parameter, 7)
    layer.reset_parameters()
    assert all(parameter.abs().max() < 1 for parameter in layer.parameters())


def test_a_used_layer_can_be_copied_and_saved(device, tmp_path):
    layer, x = make_layer(device), torch.randn(9, 16).to(device)
    output = layer(x).output
    torch.save(layer.state_dict(), tmp_path / "layer.pt")
    loaded = make_layer(device)
    loaded.load_state_dict(torch.load(tmp_path / "layer.pt"))
    assert torch.equal(copy.deepcopy(layer)(x).output, output)
    assert torch.equal(loaded(x).output, output)
