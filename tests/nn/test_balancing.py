"""Balancing the experts' load with a choice bias, and without a loss."""

import pytest
import torch

import switch_kernels as sk
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16


def test_rebalance_steps_towards_the_mean_load(device):
    layer = make_layer(device, balance_bias=True)
    assert layer.router.choice_bias.tolist() == [0] * 4
    layer.rebalance(torch.tensor([9, 1, 4, 2], dtype=torch.int32, device=device))
    assert layer.router.choice_bias.tolist() == pytest.approx([-1e-3, 1e-3, 0, 1e-3])
    layer.rebalance(torch.tensor([0.5, 0.5, 1, 0.5], device=device), rate=0.5)
    assert layer.router.choice_bias.tolist() == pytest.approx([0.499, 0.501, -0.5, 0.501])


@pytest.mark.parametrize(("dtype", "mean"), [(torch.int32, 2**31 - 2), (torch.int64, 2**40)])
def test_rebalance_is_exact_for_large_counts(dtype, mean):
    layer = make_layer("cpu", balance_bias=True)
    layer.rebalance(torch.tensor([mean + 1, mean, mean - 1, mean], dtype=dtype), rate=1)
    assert layer.router.choice_bias.tolist() == [-1, 0, 1, 0]


@pytest.mark.parametrize(
    "narrow",
    [
        lambda layer: layer.bfloat16(),
        lambda layer: layer.half(),
        lambda layer: layer.to("cpu", BF16),
        lambda layer: torch.nn.Sequential(layer).to(BF16)[0],
    ],
)
def test_the_bias_keeps_its_fp32_value_when_the_layer_narrows(narrow):
    layer, values = make_layer("cpu", balance_bias=True), torch.tensor([1.001, 0, -1e-9, 3])
    layer.router.choice_bias.copy_(values)
    assert narrow(layer).router.weight.itemsize == 2
    assert layer.router.choice_bias.dtype == torch.float32
    assert torch.equal(layer.router.choice_bias, values)


def test_the_bias_is_a_saved_buffer_that_starts_at_zero():
    layer = sk.SwitchLayer(4, 4, 4, balance_bias=True, device="meta", dtype=BF16)
    layer.to_empty(device="cpu").router.choice_bias.fill_(7)
    layer.reset_parameters()
    assert [name for name, _ in layer.named_buffers()] == ["router.choice_bias"]
    torch.testing.assert_close(layer.state_dict()["router.choice_bias"], torch.zeros(4))


def test_a_step_leaves_the_bias_alone(device):
    layer = make_layer(device, balance_bias=True)
    grads_of(layer, torch.randn(40, 16).to(device).requires_grad_())
    assert layer.router.choice_bias.tolist() == [0] * 4


def test_rebalancing_between_forward_and_backward_changes_no_gradient(device):
    layer = make_layer(device, balance_bias=True)
    x = torch.randn(40, 16).to(device).requires_grad_()

    def run(x):
        result = layer(x)
        layer.rebalance(result.routing.counts, rate=0.5)
        return result

    assert all(map(torch.equal, grads_of(layer, x), grads_of(layer, x, run)))


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_rebalancing_evens_out_a_skewed_router(score):
    layer = make_layer("cpu", balance_bias=True, top_k=2, score=score)
    x, spreads = torch.randn(400, 16) + 1, []
    for _ in range(100):
        counts = layer(x).routing.counts
        layer.rebalance(counts, rate=0.005)
        spreads.append(counts.max() - counts.min())
    assert spreads[0] > 150
    assert spreads[-1] < 30


@pytest.mark.parametrize(
    ("balance_bias", "counts", "rate", "message"),
    [
        (False, torch.ones(4), 0.1, "balance_bias"),
        (True, torch.ones(3), 0.1, r"counts.*\[3\]"),
        (True, [1, 2, 3, 4], 0.1, "counts.*list"),
        (True, torch.ones(4), -1, "rate.*-1"),
        (True, torch.ones(4), torch.nan, "rate.*nan"),
    ],
)
def test_bad_arguments(balance_bias, counts, rate, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        make_layer("cpu", balance_bias=balance_bias).rebalance(counts, rate)
