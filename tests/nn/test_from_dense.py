"""`from_dense`."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import switch_kernels as sk

ACTIVATIONS = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "swiglu": lambda h: F.silu(h[..., :32]) * h[..., 32:],
}


@pytest.mark.parametrize(
    ("activation", "biases", "options"),
    [
        ("relu", (False, False), {}),
        ("gelu", (True, False), {"top_k": 2}),
        ("gelu_tanh", (True, True), {"router_bias": True, "balance_bias": True}),
        ("swiglu", (False, True), {"top_k": 3, "score": "sigmoid"}),
    ],
)
def test_it_computes_what_the_dense_mlp_did(device, activation, biases, options):
    up = nn.Linear(16, 64 if activation == "swiglu" else 32, biases[0], device)
    down = nn.Linear(32, 16, biases[1], device)
    layer = sk.SwitchLayer.from_dense(
        up.weight, down.weight, 4, b_in=up.bias, b_out=down.bias, activation=activation, **options
    )
    x = (torch.randn(24, 16, device=device) + 3).requires_grad_()  # most choose the same expert
    output, expected = layer(x).output, down(ACTIVATIONS[activation](up(x)))
    torch.testing.assert_close(output, expected, rtol=1e-4, atol=1e-4)
    (output.square().mean() + expected.square().mean()).backward()
    summed = layer.experts.w_in.grad.sum(0), layer.experts.w_out.grad.sum(0)
    torch.testing.assert_close(summed, (up.weight.grad, down.weight.grad), rtol=1e-4, atol=1e-4)
    assert layer.router.weight.std() > 0.01
    assert all(buffer.eq(0).all() for buffer in layer.buffers())


def test_the_experts_are_separate_copies_in_the_weights_dtype():
    w_in, w_out = torch.randn(16, 32).bfloat16().T, torch.randn(16, 32).bfloat16()
    mlp = sk.SwitchMLP.from_dense(w_in, w_out, 4)
    assert type(mlp) is sk.SwitchMLP
    assert mlp.state_dict().keys() == sk.SwitchLayer(16, 32, 4).state_dict().keys()
    assert all(p.dtype == torch.bfloat16 and p.requires_grad for p in mlp.parameters())
    mlp.experts.w_in.detach()[0].zero_()
    assert mlp.experts.w_in.is_contiguous()
    assert torch.equal(mlp.experts.w_in[1:], w_in.expand(3, -1, -1))


def test_options_win_over_the_defaults():
    options = {"normalize": False, "capacity_factor": 2.0, "dtype": torch.float16, "device": "meta"}
    layer = sk.SwitchLayer.from_dense(torch.ones(32, 16), torch.ones(16, 32), 4, **options)
    assert (layer.normalize, layer.capacity_factor) == (False, 2.0)
    assert all(p.is_meta and p.dtype == torch.float16 for p in layer.parameters())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w_in": nn.Linear(16, 32)}, TypeError, "w_in must be a tensor"),
        ({"w_in": torch.ones(32, 16, dtype=torch.int8)}, TypeError, "w_in's dtype"),
        ({"w_out": torch.ones(4, 16, 32)}, ValueError, r"w_out must be \[out, in\]"),
        ({"w_in": torch.ones(16, 32)}, ValueError, r"w_in must be \[32, 16\]"),
        ({"w_in": torch.ones(64, 16)}, ValueError, "activation='swiglu'"),
        ({"activation": "swiglu"}, ValueError, r"w_in must be \[64, 16\]"),
        ({"b_out": torch.ones(1)}, ValueError, r"b_out must have shape \[16\]"),
        ({"b_in": torch.ones(32), "expert_bias": False}, ValueError, "expert_bias"),
        ({"experts": nn.Identity()}, ValueError, "built-in experts"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"w_in": torch.ones(32, 16), "w_out": torch.ones(16, 32), "num_experts": 4}
    with pytest.raises(error, match=message):
        sk.SwitchLayer.from_dense(**{**arguments, **changes})
