"""Which code runs, and that a kept plan does what a new one does."""

import sys

import pytest
import torch
from torch.autograd import forward_ad

import switch_kernels as sk
from switch_kernels.runtime import backend
from tests.support.emulator import emulated_gpu
from tests.support.steps import BF16, FP32, check_step, router_inputs


def test_a_step_on_an_h100_runs_eight_kernels_and_no_reference():
    x, weight = router_inputs((400, 264), 20, "cpu", BF16)
    with emulated_gpu(multiprocessors=132) as launches:
        check_step(x, weight)
    assert launches == [
        "choose_kernel",
        "assign_kernel",
        "gather",
        "combine",
        "combine_backward",
        "logits_grad_kernel",
        "router_grad_kernel",
        "sum_runs_kernel",
    ]


def test_a_decode_step_routes_in_one_launch():
    with emulated_gpu() as launches:
        sk.route(*router_inputs((32, 16), 8, "cpu"), capacity_factor=None, layout="packed")
    assert launches == ["route_one_tile_kernel"]


@pytest.mark.parametrize(("top_k", "last"), [(1, []), (8, ["combine"])])
def test_a_decode_step_takes_at_most_four_launches(top_k, last):
    layer = sk.SwitchLayer(16, 16, 16, top_k=top_k, activation="swiglu").eval()
    x, experts = torch.randn(8, 16), layer.experts
    with emulated_gpu() as launches, torch.no_grad():
        r = layer(x).routing
        routing = sk.route_choices(r.expert.view(8, -1), r.gate.view(8, -1), 16, layout="packed")
        sk.expert_ffn(x, routing, experts.w_in, experts.w_out, activation="swiglu")
    assert launches == 2 * ["route_one_tile_kernel", "hidden_kernel", "linear_kernel", *last]


def test_float64_runs_the_reference():
    with emulated_gpu() as launches:
        layer = sk.SwitchLayer(8, 8, 2, dtype=torch.float64)
        output, loss, _ = layer(torch.randn(5, 8, dtype=torch.float64))
    assert (launches, output.dtype, loss.dtype) == ([], torch.float64, torch.float64)


def test_a_missing_extension_is_an_error_that_says_how_to_fix_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "switch_kernels._C", None)
    monkeypatch.setattr(backend, "runs_kernels", lambda device: True)
    monkeypatch.setattr(backend, "extension", backend.extension.__wrapped__)
    with pytest.raises(RuntimeError, match=r"cannot load its CUDA extension.*pip install"):
        sk.route_logits(torch.zeros(2, 2))


@pytest.mark.kernels
@pytest.mark.parametrize("experts", [4, 130])
def test_plans_follow_the_data_and_everything_that_planning_reads(device, experts):
    def variants():
        x, weight = router_inputs((40, 16), experts, device, BF16)
        shifted = torch.randn(641).to(x)[1:].view(40, 16).requires_grad_()
        mask = (torch.rand(40) > 0.3).to(device)
        yield x, weight, {}
        yield shifted, weight, {}
        yield torch.randn(40, 32).to(x)[:, :16].requires_grad_(), weight, {}
        yield x, weight.detach().T.contiguous().T.requires_grad_(), {}
        yield x, weight.detach().to(FP32).requires_grad_(), {}
        yield x, weight, {"mask": mask, "capacity": 2}
        yield x, weight, {"mask": mask, "capacity": 2, "priority": "gate"}

    for _ in range(3):
        for x, weight, options in variants():
            check_step(x, weight, **options)


@pytest.mark.kernels
def test_a_call_with_one_tensor_twice_does_not_mislead_the_next(device):
    first, second = torch.randn(2, 6, 8).to(device).clone().unbind()
    routing = sk.route_logits(torch.zeros(6, 1, device=device), layout="packed")
    for _ in range(2):
        assert torch.equal(sk.combine(first, routing, first), first + first)
    assert torch.equal(sk.combine(first, routing, second), first + second)


@pytest.mark.kernels
def test_a_second_derivative_is_refused(device):
    x, weight = router_inputs((6, 8), 2, device)
    routing = sk.route(x.detach(), weight.detach())
    outputs = [
        sk.route(x, weight).aux_loss,
        sk.route_logits(x).z_loss,
        sk.dispatch(x, routing),
        sk.combine(x.view(2, 3, 8), routing),
        sk.grouped_linear(x, torch.ones(2, 8, 8, device=device), routing.offsets),
    ]
    for output in outputs:
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(output.sum(), x, create_graph=True)


def test_the_self_check(target, capsys):
    from switch_kernels.__main__ import main

    assert main() == 0
    printed = capsys.readouterr().out
    assert f"implementation  {'reference' if target == 'reference' else 'kernels'}" in printed
    assert printed.count(" ok") == 9


def test_the_self_check_notices_a_wrong_result(monkeypatch):
    from switch_kernels.__main__ import main

    monkeypatch.setattr(sk, "combine", lambda *args, **kw: 1.1 * sk.reference.combine(*args, **kw))
    assert main() == 1


@pytest.mark.kernels
def test_forward_mode_is_refused_even_without_gradients(device):
    logits = torch.randn(4, 2).to(device)
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        sk.route_logits(forward_ad.make_dual(logits, logits))
