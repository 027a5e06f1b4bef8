"""`route_choices`: a `Routing` from the caller's own experts and gates."""

import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.choices import check_choices
from tests.support.ffn import random_choices
from tests.support.steps import BF16, FP16, FP32, INDICES, name_of
from tests.support.strides import LAYOUTS


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"capacity_factor": None, "layout": "packed"},
        {"capacity": 2, "group_size": 12, "layout": "packed"},
        {"capacity_factor": 0.5, "priority": "gate"},
        {"capacity": 3, "group_size": 24, "priority": "gate", "layout": "packed"},
    ],
    ids=name_of,
)
def test_repeated_missing_and_masked_choices_with_gates_of_either_sign(device, options, top_k):
    expert = torch.randint(-2, 7, (4, 24, top_k)).to(device)
    mask = (torch.rand(4, 24) > 0.2).to(device)
    gate = (torch.randn(4, 24, top_k) * 4).round().to(device) + 0.5
    gate = gate.where((expert >= 0) & (expert < 5) & mask[..., None], torch.nan)
    check_choices(expert, gate.requires_grad_(), 5, mask=mask, **options)


@pytest.mark.parametrize(
    ("index", "real"), [(torch.int32, BF16), (torch.int64, FP16), (torch.int32, FP32)], ids=name_of
)
@pytest.mark.cpu
def test_dtypes(device, index, real):
    expert, gate = random_choices((40,), 5, 3, device)
    check_choices(expert.to(index), gate.detach().to(real).requires_grad_(), 5)


def test_an_index_past_int32_does_not_wrap_into_range(device):
    expert = torch.tensor([[2**32, 1, 2**32 + 1], [-(2**32), 2**63 - 1, 0]], device=device)
    routing = check_choices(expert, torch.ones(2, 3, device=device, requires_grad=True), 5)
    assert routing.expert.tolist() == [[-1, 1, -1], [-1, -1, 0]]


def test_a_token_may_name_an_expert_twice(device):
    expert, gate = torch.tensor([[1, 1, 1]], device=device), torch.tensor([[1.0, 2, 4]])
    routing = sk.route_choices(expert, gate.to(device), 5, capacity=2)
    assert routing.slot.tolist() == [[2, 3, -1]]
    x = torch.ones(1, 8, device=device)
    assert sk.combine(sk.dispatch(x, routing), routing).tolist() == [[3] * 8]


@pytest.mark.parametrize("lay_out", LAYOUTS)
@pytest.mark.cpu
def test_strides(device, lay_out):
    expert, gate = random_choices((2, 20), 5, 3, device)
    check_choices(lay_out(expert), lay_out(gate.detach()).requires_grad_(), 5)


@pytest.mark.parametrize(
    ("shape", "experts", "top_k"), [((0,), 5, 3), ((), 5, 3), ((700,), 300, 8)]
)
def test_sizes(device, shape, experts, top_k):
    check_choices(*random_choices(shape, experts, top_k, device), experts, layout="packed")


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.cpu
def test_a_routers_own_choices_give_its_routing(device, top_k):
    options = {"priority": "gate", "group_size": 20, "capacity_factor": 0.8}
    routed = sk.route_logits(torch.randn(40, 5).to(device), top_k=top_k, **options)
    again = sk.route_choices(routed.expert.view(40, -1), routed.gate.view(40, -1), 5, **options)
    for name in (*INDICES, "gate"):
        assert torch.equal(getattr(again, name), getattr(routed, name)), name
    oracle.assert_close(again.drop_rate, routed.drop_rate, 1e-6)


def test_the_callers_tensors_stay_as_they_were(device):
    expert = torch.tensor([[9, 0, -4]], dtype=torch.int32, device=device)
    gate = torch.ones(1, 3, device=device)
    assert sk.route_choices(expert, gate, 5).gate.tolist() == [[0, 1, 0]]
    assert (expert.tolist(), gate.tolist()) == ([[9, 0, -4]], [[1, 1, 1]])
