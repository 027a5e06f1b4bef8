"""The benchmark's check of each contender passes right results and rejects wrong ones."""

import sys

import pytest
import torch

from bench import PEERS
from bench.cases import Case, parse_case
from bench.data import Weights, draw_tokens, draw_weight
from bench.peers.own import ComposedLayer, FusedLayer
from bench.timing import verify
from bench.timing.layers import LayerData
from tests.support.check_peers import CASES, check
from tests.support.processes import run

CPU = torch.device("cpu")


@pytest.mark.kernels
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_kernels_pass_the_benchmarks_checks(device, case):
    works = check("switch_kernels", case, device, ("routing", "ops", "layer"))
    assert works[-1] == "layer step"


@pytest.mark.parametrize(
    "name",
    ["composed", "transformers-grouped", "transformers-batched", "stock", "stock-batched"],
)
def test_each_contender_that_needs_no_other_package_is_right(name):
    assert [work for case in CASES for work in check(name, case)]


@pytest.mark.slow
def test_the_compiled_layer_is_right():
    assert check("padded-compiled", CASES[2]) == ["layer step"]


@pytest.mark.skipif(not PEERS.exists(), reason="run `make peers`")
def test_each_installed_peer_is_right():
    printed = run(sys.executable, "-m", "tests.support.check_peers", TRITON_INTERPRET="1")
    assert printed.count(" is right") == 6


def check_two_experts(x, spoil=lambda y: y):
    """A layer under autocast, in which the sign of feature 2 chooses the expert."""
    case = Case("by hand", 2, 3, 2, 2.0, 1, "autocast")
    router, w_in = torch.tensor([[0.0, 0, 1], [0, 0, -1]]), torch.tensor([[[1.0, -3, 0]]] * 2)
    weights = Weights(*map(torch.nn.Parameter, (router, w_in, torch.ones(2, 3, 1))))
    contender, x = FusedLayer(case, weights, 1), torch.tensor(x, requires_grad=True)
    contender.drops = True
    layer = case.autocast(CPU)(lambda x: [spoil(contender(x)[0])])
    verify.layer_step(contender, layer, x, verify.expected_layer(case, x, weights))


@pytest.mark.parametrize(
    "token",
    [
        pytest.param([1.003, 0.334, 1], id="rounding turns a hidden unit off"),
        pytest.param([0.9982, 0.3329, 1], id="rounding turns it on"),
        pytest.param([-1, 1, 1], id="no hidden unit fires"),
    ],
)
def test_a_right_layer_passes_at_the_relus_edge(token):
    check_two_experts([token, [1.0, 0, -1]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * torch.tensor([[1], [2]]), "y is off"),
        (lambda y: y * torch.tensor([[1], [0]]), "kept 0 tokens"),
        (lambda y: torch.stack((y[0], 2 * y[1] - y[1].detach())), "dx is off"),
    ],
)
def test_a_fault_in_the_last_expert_is_rejected(spoil, message):
    with pytest.raises(ArithmeticError, match=message):
        check_two_experts([[-1.0, 0, 1], [1, 0, -1]], spoil)  # only the second has output


@pytest.mark.parametrize("name", Weights._fields)
def test_a_wrong_gradient_of_a_weight_is_rejected(name):
    data = LayerData(CASES[0], CPU)
    contender, expected = ComposedLayer(data.case, data.weights, 0), data.expected
    getattr(data.weights, name).register_hook(lambda grad: 1.1 * grad)
    with pytest.raises(ArithmeticError, match=f"{name}'s gradient"):
        verify.layer_step(contender, contender, data.x, expected)


@pytest.mark.parametrize("shape", ["4096,8,8,1.0", "4096,16,256,1.0", "4096,512,64,none,1,8"])
def test_no_drawn_token_is_near_a_tie(shape):
    case = parse_case(shape)
    weight = draw_weight(case, CPU)
    best = (draw_tokens(case, weight) @ weight.T).topk(case.top_k + 1)
    assert (best.values[:, -2] - best.values[:, -1]).min() > 0.15
    assert best.indices[:, 0].unique().numel() > case.experts / 2
