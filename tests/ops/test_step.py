"""Whole routing steps against the oracle, across dtypes, sizes, options and strides."""

import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.steps import (
    BF16,
    DTYPES,
    FP32,
    PAIRS,
    VALUES,
    assert_routing,
    check_step,
    name_of,
    router_inputs,
)
from tests.support.strides import LAYOUTS


@pytest.mark.parametrize("experts", [5, 130])
@pytest.mark.parametrize(("x_dtype", "w_dtype"), PAIRS, ids=name_of)
@pytest.mark.cpu
def test_dtypes(device, x_dtype, w_dtype, experts):
    x, weight = router_inputs((3, 23, 40), experts, device, x_dtype, w_dtype)
    bias = torch.randn(experts).to(weight).requires_grad_()
    check_step(x, weight, bias)


@pytest.mark.parametrize(
    ("tokens", "width", "experts"),
    [
        (0, 8, 3),
        (1, 1, 1),
        (32, 768, 8),
        (33, 7, 2),
        (100, 1000, 24),
        (65, 264, 64),
        (129, 72, 128),
        (150, 136, 129),
        (20, 24, 4096),
        (6200, 16, 33),
        (12300, 16, 100),
        (4100, 16, 264),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.cpu
def test_sizes(device, tokens, width, experts, dtype):
    check_step(*router_inputs((tokens, width), experts, device, dtype))


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("priority", ["position", "gate"])
@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 0.8},
        {"capacity": 3, "group_size": 48},
        {"capacity": 2, "group_size": 24},
        {"capacity": 1, "group_size": 3},
        {"capacity": 13, "group_size": 12},
        {"capacity": 300},
    ],
    ids=name_of,
)
def test_options(device, options, priority, layout):
    x, weight = router_inputs((4, 24, 16), 5, device)
    mask = (torch.rand(4, 24) > 0.2).to(device)
    check_step(x, weight, mask=mask, priority=priority, layout=layout, **options)


@pytest.mark.parametrize("options", [{}, {"group_size": 10, "priority": "gate"}], ids=name_of)
@pytest.mark.cpu
def test_no_capacity_drops_nothing(device, options):
    x, weight = router_inputs((30, 16), 4, device)
    routing = check_step(x, weight, capacity_factor=None, layout="packed", **options)
    assert routing.capacity is None
    assert routing.drop_rate == 0


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_more_tiles_and_groups_than_one_scan_step(device, layout):
    logits = torch.randn(140, 100).to(device)
    logits[:, 50] += 4
    options = {"group_size": 2, "capacity": 1, "layout": layout}
    assert_routing(sk.route_logits(logits, **options), oracle.route(oracle.leaf(logits), **options))


@pytest.mark.parametrize("experts", [3, 200])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.cpu
def test_route_logits(device, dtype, experts):
    logits = torch.randn(2, 21, experts).to(device, dtype).requires_grad_()
    check_step(logits, None, mask=(torch.rand(2, 21) > 0.3).to(device, torch.int64))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.cpu
def test_separate_route_and_dispatch(device, dtype):
    check_step(*router_inputs((50, 24), 4, device, dtype), fused=False)


@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize(("dtype", "added"), PAIRS, ids=name_of)
@pytest.mark.cpu
def test_residual_of_any_dtype_and_another_width(device, dtype, added, width):
    residual = torch.randn(20, width).to(device, added).requires_grad_()
    check_step(*router_inputs((20, 8), 3, device, dtype), residual=residual)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("dtype", "low"), [p for p in PAIRS if p[1] != FP32], ids=name_of)
@pytest.mark.cpu
def test_autocast_narrows_the_buffer_and_not_the_router(device, dtype, low, fused):
    x, weight = router_inputs((40, 24), 4, device, dtype, FP32)
    with torch.autocast(device.type, low):
        assert sk.route_and_dispatch(x, weight)[0].dtype == low
        check_step(x, weight, fused=fused)


@pytest.mark.parametrize("experts", [4, 136])
@pytest.mark.parametrize("lay_out", LAYOUTS)
@pytest.mark.cpu
def test_strides_and_alignment(device, lay_out, experts):
    x, weight = router_inputs((2, 20, 16), experts, device, BF16)
    tensors = (x, weight, torch.randn(experts).to(x), torch.randn_like(x))
    x, weight, bias, residual = (lay_out(t.detach()).requires_grad_() for t in tensors)
    mask = lay_out((torch.rand(2, 20) > 0.2).to(device))
    check_step(x, weight, bias, residual=residual, mask=mask, lay_out=lay_out)


def test_gradients_with_stride_zero(device):
    x, weight = router_inputs((40, 16), 4, device)
    buffer, routing = sk.route_and_dispatch(x, weight)
    (sk.combine(buffer, routing).sum() + buffer.sum() + routing.logits.sum()).backward()
    x64, weight64 = oracle.leaf(x), oracle.leaf(weight)
    expected = oracle.route(oracle.logits(x64, weight64))
    buffer64 = oracle.dispatch(x64, expected)
    (oracle.combine(buffer64, expected).sum() + buffer64.sum() + expected.logits.sum()).backward()
    oracle.assert_close(x.grad, x64.grad, 1e-4)
    oracle.assert_close(weight.grad, weight64.grad, 1e-4)


@pytest.mark.parametrize("field", VALUES)
@pytest.mark.cpu
def test_each_field_alone_has_its_gradient(device, field):
    x, weight = router_inputs((40, 16), 4, device)
    x64, weight64 = oracle.leaf(x), oracle.leaf(weight)
    getattr(sk.route_and_dispatch(x, weight)[1], field).square().sum().backward()
    getattr(oracle.route(oracle.logits(x64, weight64)), field).square().sum().backward()
    oracle.assert_close(x.grad, x64.grad, 1e-4)
    oracle.assert_close(weight.grad, weight64.grad, 1e-4)


@pytest.mark.parametrize("experts", [4, 130])
@pytest.mark.parametrize("trained", range(3))
@pytest.mark.cpu
def test_frozen_inputs(device, trained, experts):
    inputs = [*router_inputs((40, 16), experts, device), torch.randn(experts).to(device)]
    check_step(*(t.detach().requires_grad_(i == trained) for i, t in enumerate(inputs)))


def test_a_single_token_needs_no_leading_dimension(device):
    check_step(*router_inputs((16,), 4, device))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_no_tokens_in_groups(device, layout):
    check_step(*router_inputs((0, 5, 8), 3, device), group_size=5, layout=layout)


@pytest.mark.parametrize(("x_dtype", "w_dtype"), PAIRS, ids=name_of)
def test_logits_are_fp32_whatever_the_flags(device, x_dtype, w_dtype):
    x, weight = router_inputs((64, 4096), 16, device, x_dtype, w_dtype)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, BF16):
            logits = sk.route(x, weight).logits.cpu()
    finally:
        torch.set_float32_matmul_precision("highest")
    x, weight = oracle.leaf(x), oracle.leaf(weight)
    oracle.assert_close(logits, x @ weight.T, 2e-5)
    assert ((logits - x @ weight.T).abs() <= 5e-5 * x.norm(dim=1).outer(weight.norm(dim=1))).all()


def test_float64_passes_gradcheck(device):
    x, weight = router_inputs((6, 4), 3, device, torch.float64)

    def step(x, weight, bias):
        buffer, routing = sk.route_and_dispatch(x, weight, bias)
        return sk.combine(buffer.sin(), routing, x), routing.aux_loss, routing.z_loss

    assert torch.autograd.gradcheck(step, (x, weight, torch.randn(3).to(x).requires_grad_()))
