"""The layer among the tools of real training code."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import oracle
from tests.support.emulator import emulated_gpu
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, FP16, FP32, name_of


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.cpu
def test_autocast_with_a_linear_after_the_layer(device, dtype):
    layer, head = make_layer(device, activation="gelu"), nn.Linear(16, 3, device=device)
    x = torch.randn(40, 16).to(device).requires_grad_()

    def run(x, enabled):
        with torch.autocast(device.type, dtype, enabled):
            output, loss, _ = layer(x)
            assert output.dtype == (dtype if enabled else FP32)
            return head(output), loss

    narrow, wide = grads_of(layer, x, run, enabled=True), grads_of(layer, x, run, enabled=False)
    assert all(grad.dtype == FP32 for grad in narrow[1:])
    for actual, expected in zip(narrow, wide, strict=True):
        oracle.assert_close(actual, expected, 2 * oracle.tolerance(dtype))


def test_grad_scaler_skips_the_step_with_an_overflow(device):
    layer, scaler = make_layer(device), torch.amp.GradScaler(device.type, init_scale=64)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for overflow in (False, True):
        x, before = torch.randn(20, 16).to(device), layer.router.weight.clone()
        x[-1, 0] = torch.inf if overflow else 0
        optimizer.zero_grad()
        with torch.autocast(device.type, FP16):
            output, loss, _ = layer(x)
        scaler.scale(output.float().square().mean() + loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(layer.router.weight, before) == overflow
    assert scaler.get_scale() == 32


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_changes_neither_loss_nor_gradients(device, reentrant):
    plain = make_layer(device, jitter=0.1, dropout=0.1, z_loss_weight=0.1)
    saving, x = copy.deepcopy(plain), torch.randn(20, 16).to(device)
    results = []
    for layer in (plain, saving):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        out = layer(leaf) if layer is plain else checkpoint(layer, leaf, use_reentrant=reentrant)
        (out[0].square().sum() + 100 * out[1]).backward()
        results.append([out[1], leaf.grad, *(p.grad for p in layer.parameters())])
    torch.testing.assert_close(*results)


def test_gradients_accumulate(device):
    layer, batches = make_layer(device), torch.randn(2, 20, 16).to(device).requires_grad_()
    separate = [grads_of(layer, x)[3:] for x in batches]
    for output, loss, _ in [layer(x) for x in batches]:
        (output.square().sum() + 100 * loss).backward()
    for parameter, first, second in zip(layer.parameters(), *separate, strict=True):
        torch.testing.assert_close(parameter.grad, first + second)


def test_inference_mode_and_then_training(device):
    layer, x = make_layer(device), torch.randn(20, 16).to(device).requires_grad_()
    with torch.inference_mode():
        output = layer(x).output
    assert torch.equal(grads_of(layer, x)[0], output)


def test_outputs_may_be_changed_in_place(device):
    layer, x = make_layer(device), torch.randn(2, 9, 16).to(device).requires_grad_()
    in_place = grads_of(layer, x, lambda x: (layer(x).output.add_(x), torch.zeros(())))
    torch.testing.assert_close(
        in_place[2:], grads_of(layer, x, lambda x: (layer(x).output + x, 0))[2:]
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_adding_to_the_input_in_place_does_the_same_on_the_kernels_and_the_reference(dtype):
    layer, x = make_layer("cpu", dtype), torch.randn(20, 16).to(dtype).requires_grad_()

    def in_place(x):
        h = x.clone()
        h += layer(h).output
        return h, 0

    def trains():
        try:
            actual = grads_of(layer, x, in_place)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return False
        expected = grads_of(layer, x, lambda x: (x + layer(x).output, 0))
        torch.testing.assert_close(actual, expected)
        return True

    on_the_reference = trains()
    with emulated_gpu():
        assert trains() == on_the_reference


@pytest.mark.parametrize("options", [{}, {"top_k": 2, "activation": "swiglu"}], ids=name_of)
def test_backward_twice_with_jitter_and_dropout(device, options):
    layer = make_layer(device, jitter=0.1, dropout=0.1, **options)
    x = torch.randn(20, 16).to(device).requires_grad_()
    output, loss, _ = layer(x)
    total, inputs = output.square().sum() + loss, [x, *layer.parameters()]
    first, second = (torch.autograd.grad(total, inputs, retain_graph=True) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_the_layers_gradients_follow_its_dropout(device):
    """With ReLU the output scales with each expert weight, so weight . gradient gives it back."""
    layer = make_layer(device, jitter=0.1, dropout=0.5, top_k=2)
    output = layer(torch.randn(20, 16).to(device)).output
    (output.square().sum() / 2).backward()
    for weight in layer.experts.parameters():
        oracle.assert_close((weight * weight.grad).sum(), output.square().sum(), 1e-4)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_unused_rows_do_not_trip_anomaly_detection(device):
    layer = make_layer(device, BF16, capacity=2, activation="gelu")
    with torch.autograd.detect_anomaly():
        results = grads_of(layer, torch.randn(20, 16).to(device, BF16).requires_grad_())
    assert all(result.isfinite().all() for result in results)
