"""Top-k choices, sigmoid scores, normalised gates and the choice bias."""

import math
import sys

import pytest
import torch

import switch_kernels as sk
from bench.peers import loading
from tests.support import oracle
from tests.support.processes import run
from tests.support.steps import BF16, DTYPES, FP32, VALUES, check_step, name_of, router_inputs

INF, NAN = math.inf, math.nan
EXAMPLE = [[2.1, 0.5, 1.8, -0.2]]
SCORES = ["softmax", "sigmoid"]


def near(values):
    return pytest.approx(values, abs=1e-4)


def small_bias(experts, device):
    return (torch.randn(experts) / experts).to(device)


@pytest.mark.parametrize(
    ("normalize", "gates"), [(False, [0.4895, 0.3626]), (True, [0.5744, 0.4256])]
)
def test_worked_example(device, normalize, gates):
    routing = sk.route_logits(torch.tensor(EXAMPLE, device=device), top_k=2, normalize=normalize)
    assert routing.expert.tolist() == [[0, 2]]
    assert routing.gate[0].tolist() == near(gates)


def test_a_single_normalised_gate_is_one_and_still_trains_the_router(device):
    logits = torch.tensor(EXAMPLE, device=device, requires_grad=True)
    gate = sk.route_logits(logits, normalize=True).gate
    gate.sum().backward()
    assert gate.tolist() == [1]
    assert logits.grad[0].tolist() == near([1 - 0.4895, -0.0988, -0.3626, -0.0491])


def test_the_choice_bias_turns_the_choice_and_not_the_gate(device):
    logits, bias = (torch.tensor(values, device=device) for values in (EXAMPLE, [0, 0, 0.2, 0]))
    routing = sk.route_logits(logits, choice_bias=bias)
    assert routing.expert.tolist() == [2]
    assert routing.gate.tolist() == near([0.3626])


def test_the_capacity_counts_choices(device):
    logits = torch.zeros(8, 4, device=device)
    routing = sk.route_logits(logits, top_k=2, capacity_factor=1.5)
    assert (routing.capacity, routing.token.shape) == (6, (4, 6))
    assert (routing.counts.tolist(), routing.kept.tolist()) == ([8, 8, 0, 0], [6, 6, 0, 0])
    assert routing.drop_rate.item() == 0.25


@pytest.mark.parametrize(("normalize", "gate"), [(False, 0.3626), (True, 0.4256)])
def test_dropping_one_choice_leaves_the_other_as_it_was(device, normalize, gate):
    logits = torch.tensor([[2.0, 1, 0, 0], *EXAMPLE], device=device)
    routing = sk.route_logits(logits, top_k=2, normalize=normalize, capacity=1)
    assert routing.slot.tolist() == [[0, 1], [-1, 2]]
    assert sk.combine(torch.ones(4, 1, 8, device=device), routing)[1].tolist() == near([gate] * 8)


def test_gate_priority_goes_by_the_score_before_normalising(device):
    scores = torch.tensor([[0.4, 0.2, 0.2, 0.2], [0.5, 0.48, 0.01, 0.01]], device=device)
    routing = sk.route_logits(scores.log(), top_k=2, normalize=True, priority="gate", capacity=1)
    assert routing.gate[0, 0] > routing.gate[1, 0]
    assert routing.slot.tolist() == [[-1, -1], [0, 1]]


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("biased", [False, True])
def test_hard_rows_take_distinct_experts_in_range(device, score, biased):
    rows = [[1] * 5, [-INF, -INF, -INF, 2, -INF], [NAN] * 5, [-INF] * 5, [0, INF, NAN, 1, 0]]
    bias = torch.zeros(5, device=device) if biased else None
    logits = torch.tensor([*rows, [0, 1, INF, 0, 0]], device=device)
    routing = sk.route_logits(logits, top_k=3, score=score, choice_bias=bias)
    assert routing.expert[:2].tolist() == [[0, 1, 2], [3, 0, 1]]
    assert all(len(set(row) & set(range(5))) == 3 for row in routing.expert.tolist())
    assert routing.gate[1, 1:].tolist() == [0, 0]
    assert routing.gate[:2].isfinite().all()
    assert routing.gate[2:].isnan().all()
    assert routing.aux_loss.isnan()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("row", [[0, INF, 0, 1, 0], [0, NAN, 0, 1, 0], [-INF] * 5])
def test_the_aux_loss_shows_a_non_finite_token_even_if_it_is_dropped(device, score, row):
    logits = torch.tensor([[2.0, 1, 0, 1, 0], row], device=device)
    routing = sk.route_logits(logits, top_k=3, score=score, capacity=1)
    assert routing.aux_loss.isnan()


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.cpu
def test_no_choice_bias_opens_a_closed_expert(device, score, top_k):
    logits = torch.randn(40, 5).to(device)
    logits[:, 1] = -INF
    bias = torch.tensor([-5.0, 100, -5, -5, -5], device=device)
    routing = check_step(logits.requires_grad_(), None, top_k=top_k, score=score, choice_bias=bias)
    assert routing.counts[1] == 0


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("centre", [-120, 120])
def test_saturated_sigmoid_scores_keep_their_order_and_ratios(device, centre, top_k):
    logits = (torch.randn(40, 5) + centre).to(device).requires_grad_()
    routing = check_step(logits, None, top_k=top_k, score="sigmoid", normalize=True)
    assert routing.gate.view(40, top_k).sum(1).tolist() == near([1] * 40)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.cpu
def test_normalising_scores_that_underflow_and_that_a_bias_chose(device, score, top_k):
    logits = (torch.randn(40, 5) + torch.tensor([0, -200, -200, -200, 0])).to(device)
    bias = torch.tensor([0.0, 4, 3, 2, 0], device=device)
    options = {"top_k": top_k, "score": score, "normalize": True, "choice_bias": bias}
    routing = check_step(logits.requires_grad_(), None, **options)
    assert routing.gate.view(40, top_k).sum(1).tolist() == near([1] * 40)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("top_k", [1, 3])
def test_uniform_routing_has_aux_loss_one(device, score, top_k):
    logits = torch.stack([torch.tensor([4.0, 3, 2, 1, 0]).roll(t) for t in range(40)]).to(device)
    assert sk.route_logits(logits, top_k=top_k, score=score).aux_loss.item() == near(1)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize(
    ("experts", "top_k"), [(5, 1), (5, 3), pytest.param(130, 2, marks=pytest.mark.cpu)]
)
def test_scores_and_gates(device, experts, top_k, score, normalize, biased):
    x, weight = router_inputs((40, 16), experts, device)
    options = {"top_k": top_k, "score": score, "normalize": normalize}
    check_step(x, weight, choice_bias=small_bias(experts, device) if biased else None, **options)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(
    "options",
    [
        {"capacity_factor": 0.8, "priority": "gate"},
        {"capacity": 7, "group_size": 24, "priority": "gate", "normalize": True},
        {"capacity": 1, "group_size": 3},
        {"capacity": 20, "group_size": 48, "jitter": 0.5, "score": "sigmoid"},
        {"capacity": 300, "fused": False},
    ],
    ids=name_of,
)
@pytest.mark.cpu
def test_capacity_options_with_nan_in_padding(device, options, layout):
    x, weight = router_inputs((4, 24, 16), 5, device)
    mask = (torch.rand(4, 24) > 0.2).to(device)
    x.detach()[~mask] = NAN
    check_step(x, weight, top_k=3, mask=mask, layout=layout, **options)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 5, 3), (1, 2, 2), (33, 32, 32), (150, 64, 8), (20, 1000, 6), (4100, 8, 2)],
)
@pytest.mark.cpu
def test_sizes(device, tokens, experts, top_k):
    x, weight = router_inputs((tokens, 24), experts, device, BF16)
    check_step(x, weight, top_k=top_k, normalize=True, layout="packed")


@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.cpu
def test_dtypes_and_a_residual(device, dtype, width):
    residual = torch.randn(40, width).to(device).requires_grad_()
    logits = torch.randn(40, 5).to(device, dtype).requires_grad_()
    check_step(logits, None, top_k=3, residual=residual)


@pytest.mark.parametrize("field", VALUES)
@pytest.mark.cpu
def test_each_field_alone_has_its_gradient(device, field):
    logits = torch.randn(40, 5).to(device).requires_grad_()
    logits64, options = oracle.leaf(logits), {"top_k": 3, "score": "sigmoid", "normalize": True}
    getattr(sk.route_logits(logits, **options), field).square().sum().backward()
    getattr(oracle.route(logits64, **options), field).square().sum().backward()
    oracle.assert_close(logits.grad, logits64.grad, 1e-4)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_choices_are_summed_in_their_order_in_fp32_and_rounded_once(device, dtype):
    expert = torch.tensor([[2, 0, 3, 1], [0, 1, 2, 3], [3, 1, 0, 2]], device=device)
    routing = sk.route_choices(expert, torch.ones(3, 4, device=device), 4, capacity=3)
    rows = torch.zeros(12, 8, device=device, dtype=dtype)
    terms = torch.tensor([[2**30, 1, -(2**30), 1], [1, 2**30, 1, -(2**30)], [256, 1, 1, 0]])
    rows[routing.slot.flatten()] = terms.view(12, 1).to(rows)
    x = torch.zeros_like(rows[:3]).requires_grad_()
    sk.dispatch(x, routing).backward(rows.view(4, 3, 8))
    for total in (sk.combine(rows, routing), x.grad):
        assert total.tolist() == [[1] * 8, [0] * 8, [258] * 8]


@pytest.mark.skipif(not loading.PEERS.exists(), reason="run `make peers`")
def test_agrees_with_megatron_core():
    printed = run(sys.executable, "-m", "tests.support.check_megatron", TRITON_INTERPRET="1")
    assert printed.count("agrees") == 12
