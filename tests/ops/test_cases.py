"""Worked examples, and faults that users of other mixture-of-experts libraries have reported."""

import math

import numpy as np
import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.steps import BF16, DTYPES, FP16, check_step, logits_for, name_of, router_inputs

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("tokens", "experts", "factor", "capacity"),
    [(8, 4, 1.5, 3), (1, 8, 1.25, 1), (180, 2, 1.4, 126), (0, 4, 1, 1), (30, 1, 1 / 3, 10)],
)
def test_capacity(tokens, experts, factor, capacity):
    assert sk.expert_capacity(tokens, experts, factor) == capacity
    assert (
        sk.route_logits(torch.zeros(tokens, experts), capacity_factor=factor).capacity == capacity
    )


@pytest.mark.parametrize("integer", [np.int16, np.uint16, np.int32, np.int64])
def test_numpy_numbers_do_not_overflow(integer):
    tokens, logits, factor = integer(16384), torch.zeros(16384, 8), np.float64(2**0.5)
    capacities = [
        sk.expert_capacity(tokens, 8, 2**0.5),
        sk.expert_capacity(16384, integer(8), factor),
        sk.route_logits(logits, capacity_factor=factor, group_size=tokens).capacity,
        sk.route_logits(logits, capacity_factor=factor / 2, top_k=integer(2)).capacity,
        sk.route_logits(logits, capacity=integer(2896), group_size=integer(4096)).capacity,
    ]
    sizes = map(integer, (8, 8, 8))
    layer = sk.SwitchLayer(*sizes, capacity_factor=factor, group_size=tokens)
    capacities.append(layer(logits).routing.capacity)
    assert [(type(capacity), capacity) for capacity in capacities] == [(int, 2896)] * 6


def test_worked_example(device):
    routing = sk.route_logits(torch.tensor([[2.1, 0.5, 1.8, -0.2]], device=device))
    assert [round(p, 2) for p in routing.prob_sum.tolist()] == [0.49, 0.10, 0.36, 0.05]
    assert routing.expert.tolist() == [0]
    x = torch.tensor([[1.0, -2.0]], device=device)
    y = sk.combine(3 * sk.dispatch(x, routing), routing, residual=x)
    assert y[0].tolist() == pytest.approx([0.49 * 3 + 1, 0.49 * -6 - 2], abs=0.03)


def test_uniform_routing_has_aux_loss_one(device):
    routing = sk.route_logits(logits_for(torch.arange(40) % 4, 4, device))
    assert routing.aux_loss.item() == pytest.approx(1)


def test_one_token_trains_every_row_of_the_router(device):
    x, weight = router_inputs((1, 8), 5, device)
    sk.combine(*sk.route_and_dispatch(x, weight)).square().sum().backward()
    assert (weight.grad.abs().sum(1) > 0).all()


def test_each_sequence_keeps_its_first_two(device):
    logits = logits_for([[1] * 5] * 2, 2, device)
    routing = sk.route_logits(logits, group_size=5, capacity=2)
    assert routing.slot.tolist() == [4, 5, -1, -1, -1, 6, 7, -1, -1, -1]
    assert routing.drop_rate.item() == pytest.approx(0.6)


def test_gate_priority_keeps_the_largest_and_breaks_ties_in_token_order(device):
    logits = torch.tensor([[1.0, 0], [3, 0], [2, 0], [3, 0], [2, 0]], device=device)
    assert sk.route_logits(logits, capacity=3, priority="gate").slot.tolist() == [-1, 0, 2, 1, -1]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_a_dropped_token_gets_exactly_zero_or_its_residual(device, dtype):
    routing = sk.route_logits(logits_for([0, 0, 0], 2, device), capacity=1)
    out, residual = torch.randn(2, 1, 8).to(device, dtype), torch.randn(3, 8).to(device, dtype)
    assert not sk.combine(out, routing)[1:].any()
    assert torch.equal(sk.combine(out, routing, residual)[1:], residual[1:])


def test_combine_rounds_once(device):
    routing = sk.route_logits(torch.randn(64, 2).to(device), capacity=64, layout="packed")
    out, residual = torch.randn(2, 64, 32).to(device, BF16)
    exact = routing.gate.double()[:, None] * out[routing.slot].double() + residual.double()
    assert (sk.combine(out, routing, residual) != exact.to(BF16)).float().mean() < 0.002


def test_capacity_above_the_token_count_keeps_all(device):
    routing = sk.route_logits(logits_for([1] * 4, 2, device), capacity_factor=4)
    assert routing.slot.tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("tokens", [4097, 66000])
@pytest.mark.cpu
def test_slots_count_up_across_tiles(device, tokens):
    logits = logits_for([1] * tokens, 2, device)
    routing = sk.route_logits(logits, capacity=tokens)
    assert routing.slot.tolist() == list(range(tokens, 2 * tokens))
    assert routing.z_loss.item() == pytest.approx(math.log(1 + math.e) ** 2, rel=1e-4)
    assert routing.prob_sum.sum().item() == pytest.approx(tokens, rel=1e-4)


def test_the_softmax_comes_before_the_choice(device):
    logits = torch.tensor([[0, math.log(3)]], device=device, requires_grad=True)
    gate = sk.route_logits(logits).gate
    gate.sum().backward()
    assert gate.item() == pytest.approx(0.75)
    assert logits.grad[0].tolist() == pytest.approx([-0.1875, 0.1875])


@pytest.mark.parametrize("base", [0, 1])
def test_the_choice_comes_before_any_rounding(device, base):
    weight = torch.tensor([[base, 0], [base, 0.001], [base, 0], [base, 0]]).to(device, BF16)
    assert sk.route(torch.ones(1, 2).to(weight), weight).expert.item() == 1


@pytest.mark.parametrize("experts", [5, 300])
def test_a_tie_goes_to_the_lowest_index(device, experts):
    logits = torch.full((2, experts), -1.0, device=device)
    logits[1, [2, experts - 1]] = -0.5
    assert sk.route_logits(logits).expert.tolist() == [0, 2]


def test_padding_takes_no_capacity_and_counts_nowhere(device):
    logits = torch.tensor([[9.0, 0], [9, 0], [2, 0], [1, 0]], device=device)
    padded = sk.route_logits(logits, capacity=2, mask=torch.tensor([0, 0, 1, 1], device=device))
    plain = sk.route_logits(logits[2:], capacity=2)
    assert padded.slot.tolist() == [-1, -1, 0, 1]
    assert padded.expert.tolist() == [-1, -1, 0, 0]
    for name in ("aux_loss", "z_loss", "counts", "prob_sum", "drop_rate"):
        torch.testing.assert_close(getattr(padded, name), getattr(plain, name))


@pytest.mark.parametrize("experts", [4, 130, None])
@pytest.mark.parametrize("real", [0.0, 0.7])
@pytest.mark.cpu
def test_nan_in_padding_reaches_nothing(device, experts, real):
    x, weight = router_inputs((40, 16), experts or 1, device)
    mask = (torch.rand(40) < real).to(device)
    x = x.detach().where(mask[:, None], NAN).requires_grad_()
    routing = check_step(x, weight if experts else None, mask=mask)
    assert torch.stack([routing.aux_loss, routing.z_loss, routing.drop_rate]).isfinite().all()


@pytest.mark.parametrize("row", [[NAN] * 5, [0, 1, NAN, INF, 0], [0, INF, 0, INF, 0], [-INF] * 5])
@pytest.mark.parametrize("position", [0, 3])
def test_a_non_finite_token_stays_in_range_and_alone(device, row, position):
    logits = logits_for([0, 1, 2, 0], 5, device)
    logits[position] = torch.tensor(row)
    routing = sk.route_logits(logits, capacity=1)
    assert routing.expert[position].item() == torch.tensor(row).argmax().item()
    assert routing.gate.isnan().tolist() == [t == position for t in range(4)]
    assert routing.aux_loss.isnan()
    y = sk.combine(torch.ones(5, 1, 2, device=device), routing)
    poisoned = [t == position and routing.slot[t].item() >= 0 for t in range(4)]
    assert y.isnan().any(1).tolist() == poisoned


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("value", [NAN, INF])
def test_a_non_finite_input_token(device, dtype, value):
    x, weight = router_inputs((40, 16), 5, device, dtype)
    x.detach()[3, 2] = value
    routing = check_step(x, weight)
    assert routing.gate.isnan().nonzero().tolist() == [[3]]


def test_minus_infinity_closes_an_expert(device):
    x, weight = router_inputs((40, 16), 4, device)
    bias = torch.tensor([-INF, 0, -INF, 0], device=device, requires_grad=True)
    routing = check_step(x, weight, bias)
    assert routing.counts[[0, 2]].tolist() == [0, 0]
    assert routing.aux_loss.isfinite()


def test_an_infinite_weight_closes_an_expert(device):
    x, weight = router_inputs((8, 16), 3, device)
    weight.detach()[1, 0] = -INF
    routing = sk.route(x.abs(), weight)
    assert routing.logits[:, 1].tolist() == [-INF] * 8
    assert routing.gate.isfinite().all()


def test_far_more_tokens_than_slots(device):
    check_step(*router_inputs((300, 8), 2, device), capacity=1)


def test_the_aux_loss_gradient_does_not_underflow_in_fp16(device):
    x, weight = router_inputs((512, 16), 8, device, FP16, torch.float32)
    (1e-5 * sk.route(x, weight).aux_loss).backward()
    weight64 = oracle.leaf(weight)
    (1e-5 * oracle.route(oracle.logits(oracle.leaf(x), weight64)).aux_loss).backward()
    oracle.assert_close(weight.grad, weight64.grad, 2e-3)


@pytest.mark.parametrize("lead", [16, 22])
@pytest.mark.parametrize(
    ("experts", "options"),
    [
        (5, {}),
        (130, {}),
        (5, {"normalize": True}),
        (5, {"score": "sigmoid"}),
        (5, {"top_k": 3}),
        (5, {"top_k": 3, "normalize": True}),
    ],
    ids=name_of,
)
@pytest.mark.cpu
def test_the_gradient_of_a_confident_router_does_not_cancel(device, experts, options, lead):
    x, weight = router_inputs((40, 16), experts, device)
    bias = lead * logits_for(2, experts, device)
    routing = sk.route(x, weight, bias, **options)
    weight64 = oracle.leaf(weight)
    logits64 = oracle.logits(oracle.leaf(x), weight64, oracle.leaf(bias))
    expected = oracle.route(logits64, routing, **options)
    gate_grad = torch.randn(routing.gate.shape)
    for field, grad in (("gate", gate_grad), ("aux_loss", torch.tensor(1.0))):
        actual = torch.autograd.grad(getattr(routing, field), weight, grad.to(x), retain_graph=True)
        wanted = torch.autograd.grad(getattr(expected, field), weight64, grad.double(), True)
        oracle.assert_close(*actual, *wanted, 1e-4, field)


@pytest.mark.parametrize("experts", [8, 136])
@pytest.mark.cpu
def test_the_routers_share_of_dx_when_its_rows_are_nearly_equal(device, experts):
    """The shared row cancels in dx, so the bound is relative to the terms of the sum."""
    x, weight = router_inputs((40, 16), experts, device, BF16)
    weight = (weight + 10 * torch.randn(16).to(weight) / 4).detach()
    routing = sk.route(x, weight)
    routing.gate.sum().backward()
    logits, weight = oracle.leaf(oracle.leaf(x) @ oracle.leaf(weight).T), oracle.leaf(weight)
    oracle.route(logits, routing).gate.sum().backward()
    error = x.grad.cpu() - logits.grad @ weight
    assert (error.abs() <= 1e-2 * logits.grad.abs() @ weight.abs()).all()


def test_results_are_bit_identical(device, target):
    tokens, repeats = (20000, 100) if target == "gpu" else (70, 3)
    x, weight = router_inputs((tokens, 64), 8, device)

    def step():
        buffer, routing = sk.route_and_dispatch(x, weight)
        y = sk.combine(buffer, routing)
        loss = y.square().sum() + routing.aux_loss + routing.z_loss
        return y, routing.aux_loss, routing.z_loss, *torch.autograd.grad(loss, (x, weight))

    first = step()
    for _ in range(repeats):
        assert all(map(torch.equal, step(), first))
