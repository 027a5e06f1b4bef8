"""`SwitchLayer`: its values, its options and its parameters."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import switch_kernels as sk
from tests.support import oracle
from tests.support.ffn import ACTIVATIONS, check_layer, layer_and_input
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, DTYPES, FP16, FP32, VALUES, name_of
from tests.support.strides import LAYOUTS


def padding(x):
    """A mask, under which x then holds NaN."""
    mask = (torch.rand(x.shape[:-1]) > 0.2).to(x.device)
    x.detach()[~mask] = math.nan
    return mask


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.cpu
def test_against_the_oracle(device, dtype, activation):
    options = {"capacity_factor": 1.0, "group_size": 20, "priority": "gate", "router_bias": True}
    layer, x = layer_and_input((2, 20, 16), 24, 4, device, dtype, activation=activation, **options)
    mask = (torch.rand(2, 20) > 0.1).to(device)
    assert check_layer(layer, x, mask, torch.randn_like(x, requires_grad=True)).drop_rate > 0


@pytest.mark.parametrize("called", [None, "router", "experts"])
@pytest.mark.parametrize(
    "options",
    [
        {"expert_bias": True, "normalize": True, "capacity_factor": None},
        {"top_k": 2, "activation": "swiglu", "normalize": True, "capacity_factor": 0.7},
        {"top_k": 3, "score": "sigmoid", "balance_bias": True, "expert_bias": True},
    ],
    ids=name_of,
)
@pytest.mark.cpu
def test_options_with_nan_in_padding(device, options, called):
    layer, x = layer_and_input((2, 20, 16), 24, 4, device, **options)
    if called:
        getattr(layer, called).register_forward_hook(lambda *_: None)
    check_layer(layer, x, padding(x))


@pytest.mark.parametrize(
    ("tokens", "width", "experts", "top_k", "jitter"),
    [(1, 64, 8, 1, 0), (8, 64, 130, 2, 0), (150, 72, 20, 1, 0.5), (700, 64, 4, 2, 0.01)],
)
@pytest.mark.cpu
def test_sizes_and_jitter(device, tokens, width, experts, top_k, jitter):
    options = {"top_k": top_k, "jitter": jitter, "activation": "swiglu"}
    check_layer(*layer_and_input((tokens, width), 64, experts, device, BF16, **options))


@pytest.mark.parametrize("options", [{}, {"top_k": 3, "score": "sigmoid"}], ids=name_of)
@pytest.mark.parametrize("tokens", [1, 8, 40])
def test_a_step_without_gradients_gives_the_same_result(device, tokens, options):
    layer, x = layer_and_input((tokens, 16), 24, 4, device, capacity_factor=None, **options)
    trained = layer(x, residual=x)
    with torch.no_grad():
        served = layer.eval()(x, residual=x)
    torch.testing.assert_close(pytree.tree_leaves(served), pytree.tree_leaves(trained))


@pytest.mark.parametrize(("dtype", "top_k"), [(BF16, 1), (FP16, 2)], ids=name_of)
@pytest.mark.cpu
def test_autocast_with_an_fp32_residual(device, dtype, top_k):
    options = {"top_k": top_k, "activation": "gelu", "expert_bias": True}
    layer, x = layer_and_input((40, 16), 24, 4, device, **options)
    with torch.autocast(device.type, dtype):
        check_layer(layer, x, residual=torch.randn_like(x, requires_grad=True))


@pytest.mark.cpu
def test_bf16_experts_behind_an_fp32_router(device):
    layer, x = layer_and_input((40, 16), 24, 4, device, BF16)
    layer.router.float()
    check_layer(layer, x)


@pytest.mark.parametrize("lay_out", LAYOUTS)
@pytest.mark.cpu
def test_strides_and_alignment(device, lay_out):
    layer, x = layer_and_input((2, 20, 16), 24, 4, device, BF16)
    for parameter in layer.parameters():
        parameter.data = lay_out(parameter.data)
    x, residual = (lay_out(t.detach()).requires_grad_() for t in (x, torch.randn_like(x)))
    check_layer(layer, x, residual=residual, lay_out=lay_out)


@pytest.mark.parametrize("trained", range(5))
@pytest.mark.cpu
def test_frozen_inputs(device, trained):
    layer, x = layer_and_input((40, 16), 24, 4, device, router_bias=True)
    for at, tensor in enumerate([x, *layer.parameters()]):
        tensor.requires_grad_(at == trained)
    check_layer(layer, x)


@pytest.mark.parametrize("field", VALUES)
def test_each_field_of_the_routing_alone_has_its_gradient(device, field):
    layer, x = layer_and_input((40, 16), 24, 4, device)
    x64, weight64 = oracle.leaf(x), oracle.leaf(layer.router.weight)
    getattr(layer(x).routing, field).square().sum().backward()
    getattr(oracle.route(oracle.logits(x64, weight64)), field).square().sum().backward()
    oracle.assert_close(x.grad, x64.grad, 1e-4)
    oracle.assert_close(layer.router.weight.grad, weight64.grad, 1e-4)


@pytest.mark.parametrize("top_k", [1, 2])
def test_x_as_its_own_residual_with_the_gates_in_the_loss(device, top_k):
    layer, x = layer_and_input((40, 16), 24, 4, device, top_k=top_k, capacity_factor=0.7)

    def fused(x):
        output, _, routing = layer(x, residual=x)
        return output, routing.gate.square().sum()

    def apart(x):
        return layer(x).output + x, sk.route(
            x, layer.router.weight, top_k=top_k
        ).gate.square().sum()

    for pair in zip(grads_of(layer, x, fused), grads_of(layer, x, apart), strict=True):
        oracle.assert_close(*pair, 1e-4)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_the_router_gives_fp32_logits(device, dtype, autocast):
    layer, x = layer_and_input((2, 20, 16), 24, 4, device, dtype, router_bias=True)
    with torch.autocast(device.type, BF16, autocast):
        logits = layer.router(x)
    assert logits.dtype == FP32
    expected = oracle.logits(*map(oracle.leaf, (x, *layer.router.parameters())))
    oracle.assert_close(logits, expected.view(2, 20, 4), 2e-5)


@pytest.mark.parametrize("top_k", [1, 3])
def test_later_tokens_do_not_change_earlier_outputs(device, top_k):
    options = {"top_k": top_k, "capacity_factor": 0.6, "activation": "swiglu"}
    layer, x = layer_and_input((100, 16), 24, 4, device, **options)
    output, _, routing = layer(x)
    changed = layer(torch.cat([x[:70], 3 * torch.randn_like(x[70:])])).output
    assert (routing.slot[:70] < 0).any()
    assert torch.equal(changed[:70], output[:70])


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


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "expert_bias": True}], ids=name_of)
def test_no_tokens(device, options):
    layer = make_layer(device, **options)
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


def test_expert_biases_have_a_row_for_each_expert_and_start_at_zero():
    layer = sk.SwitchLayer(4, 6, 3, activation="swiglu", expert_bias=True)
    for _ in range(2):
        assert torch.equal(layer.experts.b_in, torch.zeros(3, 12))
        assert torch.equal(layer.experts.b_out, torch.zeros(3, 4))
        for parameter in layer.parameters():
            nn.init.ones_(parameter)
        layer.reset_parameters()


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
