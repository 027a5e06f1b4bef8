"""The benchmark's check of each contender passes right results and rejects wrong ones."""

import sys

import pytest
import torch

from bench.cases import Case, draw_tokens, draw_weight, parse_case
from bench.peers import loading
from bench.timing import verify
from bench.timing.layers import layer_jobs
from bench.timing.workloads import op_jobs, routing_jobs
from switch_kernels import SwitchLayer
from tests.support.processes import run

CPU = torch.device("cpu")
CASES = [
    Case("dropping", 21, 32, 4, 1.1, 16, skewed=True),
    Case("decode", 6, 32, 4, None, 16),
    Case("autocast", 16, 32, 4, 1.25, 16, "autocast"),
]


def run_jobs(name, case, device=CPU):
    """Building a job checks the contender's result."""
    with torch.set_grad_enabled(case.training):
        jobs = [
            job
            for suite in (routing_jobs, op_jobs, layer_jobs)
            for job in suite(name, case, device)
        ]
        for job in jobs:
            assert all(tensor is None or tensor.isfinite().all() for tensor in job.calls[0]())
    assert len(jobs) == (8 if case.training else 5)


@pytest.mark.kernels
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_kernels_pass_the_benchmarks_checks(device, case):
    run_jobs("switch_kernels", case, device)


@pytest.mark.skipif(not loading.PEERS.exists(), reason="run `make peers`")
def test_each_peer_gives_the_right_result():
    printed = run(sys.executable, "-m", "tests.support.check_peers", TRITON_INTERPRET="1")
    assert printed.count(" is right") == 4


def two_experts(w_in):
    """A case, a layer under autocast and its weights. Feature 2's sign chooses the expert."""
    case = Case("by hand", 2, 3, 2, 2.0, 1, "autocast")
    layer = SwitchLayer(3, 1, 2, capacity_factor=2.0)
    weights = {
        "router.weight": torch.tensor([[0.0, 0, 1], [0, 0, -1]]),
        "experts.w_in": torch.tensor([[w_in], [w_in]]),
        "experts.w_out": torch.ones(2, 3, 1),
    }
    layer.load_state_dict(weights)
    return case, case.autocast(CPU)(layer), list(weights.values())


@pytest.mark.parametrize(
    "token",
    [
        pytest.param([1.003, 0.334, 1], id="rounding turns a hidden unit off"),
        pytest.param([0.9982, 0.3329, 1], id="rounding turns it on"),
        pytest.param([-1, 1, 1], id="no hidden unit fires"),
    ],
)
def test_a_right_layer_passes_at_the_relus_edge(token):
    case, layer, weights = two_experts([1.0, -3, 0])
    x = torch.tensor([token, [1.0, 0, -1]], requires_grad=True)
    verify.layer_step(case, layer, x, weights)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y * torch.tensor([[1], [2]]), "y is off"),
        (lambda y: y * torch.tensor([[1], [0]]), "kept 0 tokens"),
        (lambda y: torch.stack((y[0], 2 * y[1] - y[1].detach())), "dx is off"),
    ],
)
def test_a_fault_in_the_last_expert_is_rejected(spoil, message):
    case, layer, weights = two_experts([1.0, -3, 0])
    x = torch.tensor([[-1.0, 0, 1], [1, 0, -1]], requires_grad=True)  # only the second has output
    with pytest.raises(ArithmeticError, match=message):
        verify.layer_step(case, lambda x: [spoil(layer(x).output)], x, weights)


@pytest.mark.parametrize("shape", ["4096,8,8,1.0", "4096,16,256,1.0", "4096,512,16,1.0"])
def test_no_drawn_token_is_near_a_tie(shape):
    case = parse_case(shape)
    weight = draw_weight(case, CPU)
    best = (draw_tokens(case, weight) @ weight.T).topk(2)
    assert (best.values[:, 0] - best.values[:, 1]).min() > 0.15
    assert best.indices[:, 0].unique().numel() > case.experts / 2
