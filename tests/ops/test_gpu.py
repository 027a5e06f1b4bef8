"""What only a GPU can show: syncs, graphs, streams, devices and full sizes."""

import threading

import pytest
import torch
import triton

import switch_kernels as sk
from tests.support import oracle, small_steps
from tests.support.grouped import check_grouped
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, DTYPES, FP32, check_step, name_of, router_inputs

pytestmark = pytest.mark.gpu


def test_the_kernels_are_compiled_ones(device):
    from switch_kernels.kernels import choice, launch

    sk.route(*router_inputs((100, 16), 4, device))
    assert isinstance(choice.choose_kernel, triton.JITFunction)
    assert any(key[0] == id(choice.choose_kernel) for key in launch.compiled_kernels)


@pytest.mark.parametrize("options", [{}, {"priority": "gate", "group_size": 50}], ids=name_of)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_no_host_sync_and_a_graph_replays_on_new_data(device, dtype, options):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        layer = make_layer(device, dtype, **options)
        x = torch.randn(200, 16, device=device, dtype=dtype, requires_grad=True)
        grads_of(layer, x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            grads_of(layer, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):
            replayed = grads_of(layer, x)
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, replayed, grads_of(layer, x)))


def test_the_sanitizers_steps(device, capsys):
    """Also compiles their kernels ahead of the sanitizer, under which that is slow."""
    small_steps.main(device.type)
    assert "All steps are right." in capsys.readouterr().out


def test_input_that_a_side_stream_produces_late(device):
    layer, x = make_layer(device, BF16), torch.randn(200, 16, device=device, dtype=BF16)
    expected, late = layer(x).output, torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = layer(late.copy_(x)).output
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


def test_a_thread_whose_first_cuda_call_is_a_launch(device):
    layer, x, results = make_layer(device), torch.randn(50, 16, device=device), []
    expected = layer(x).output
    thread = threading.Thread(target=lambda: results.append(layer(x).output))
    thread.start()
    thread.join()
    assert torch.equal(results[0], expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_current(device):
    check_step(*router_inputs((100, 16), 4, torch.device("cuda", 1)))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize(
    ("tokens", "width", "experts"),
    [(16384, 768, 8), (8192, 1024, 64), (16384, 768, 128), (8192, 520, 2048), (12345, 1000, 24)],
)
def test_full_sizes(device, tokens, width, experts, dtype):
    check_step(*router_inputs((tokens, width), experts, device, dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_full_size_experts_with_idle_ones(device, dtype):
    check_grouped([1001, 0, 7, 2500, 0], 300, 768, 1024, dtype, device)


def test_the_gradient_of_more_than_2_to_the_31_elements(device):
    x = torch.randn(304000, 7168, device=device, dtype=BF16, requires_grad=True)
    weight = torch.randn(8, 7168, device=device, dtype=BF16) / 85
    tail = x[-64:].detach().requires_grad_()
    for api, tokens in ((sk, x), (sk.reference, tail)):
        y = api.combine(
            *api.route_and_dispatch(tokens, weight, capacity_factor=None, layout="packed")
        )
        y.backward(y.detach())
    oracle.assert_close(x.grad[-64:], tail.grad, 2e-2)
