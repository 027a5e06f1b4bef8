"""What only a GPU can show: syncs, graphs, streams, devices and full sizes."""

import threading

import pytest
import torch
import triton

import switch_kernels as sk
from tests.support import oracle, small_steps
from tests.support.ffn import (
    check_ffn,
    check_layer,
    ffn_inputs,
    layer_and_input,
    packed,
    random_choices,
)
from tests.support.grouped import check_grouped
from tests.support.layers import grads_of, make_layer
from tests.support.steps import BF16, DTYPES, FP16, FP32, check_step, name_of, router_inputs

pytestmark = pytest.mark.gpu

TOP_2 = {"top_k": 2, "score": "sigmoid", "normalize": True, "activation": "swiglu"}
BIASES = {"expert_bias": True, "router_bias": True, "balance_bias": True}
# Tokens, width, hidden width, experts, dtype and options. Most have more tiles than a GPU has
# multiprocessors, and the last two are decode steps.
LAYERS = [
    (8192, 512, 1024, 8, BF16, {"jitter": 0.01}),
    (4096, 512, 512, 8, BF16, TOP_2 | BIASES | {"jitter": 0.1}),
    (8192, 512, 512, 64, FP16, {"activation": "gelu"}),
    (2048, 512, 256, 128, BF16, {"top_k": 8, "activation": "swiglu", "capacity_factor": None}),
    (5001, 520, 776, 6, BF16, {"activation": "gelu_tanh", "expert_bias": True}),
    (4096, 256, 512, 8, FP32, TOP_2),
    (4096, 256, 2048, 8, BF16, {"capacity_factor": 1.0}),
    (512, 1600, 1600, 2, BF16, TOP_2),
    (8, 1024, 384, 64, BF16, {"top_k": 8, "activation": "swiglu", "capacity_factor": None}),
    (1, 768, 3072, 8, BF16, {}),
]


def assert_repeats(step, times=20):
    """Under one seed, since the step may draw noise."""
    results = []
    for _ in range(times):
        torch.manual_seed(1)
        results = [*results[:1], step()]
        assert all(map(torch.equal, results[0], results[-1]))


def test_the_kernels_are_compiled_ones(device):
    assert sk.implementation(device) == "kernels"
    assert not triton.knobs.runtime.interpret


@pytest.mark.parametrize(
    ("dtype", "options", "tokens", "called"),
    [
        (BF16, {}, 200, False),
        (BF16, {}, 200, True),
        (BF16, TOP_2, 4, False),
        (FP16, {"priority": "gate", "group_size": 50}, 200, False),
        (FP32, TOP_2 | BIASES | {"priority": "gate"}, 200, False),
    ],
    ids=name_of,
)
def test_no_host_sync_and_a_graph_replays_on_new_data(device, dtype, options, tokens, called):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        layer = make_layer(device, dtype, **options)
        for module in layer.children() if called else ():
            module.register_forward_hook(lambda *_: None)
        x = torch.randn(tokens, 16, device=device, dtype=dtype, requires_grad=True)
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


def test_no_host_sync_with_a_callers_choices_dropout_or_rebalancing(device):
    layer = make_layer(device, BF16, balance_bias=True)
    inputs = ffn_inputs((40, 16), 24, 4, device, BF16)
    choices = random_choices((40,), 4, 3, device)
    try:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            routing = packed(*choices, 4, capacity_factor=1)
            sk.expert_ffn(routing=routing, dropout=0.1, **inputs).sum().backward()
            layer.rebalance(routing.counts)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert layer.router.choice_bias.any()


def test_each_replay_of_a_graph_draws_new_dropout(device):
    layer, x = make_layer(device, dropout=0.5), torch.randn(200, 16, device=device)
    layer(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = layer(x).output
    graph.replay()
    first = output.clone()
    graph.replay()
    assert not torch.equal(output, first)


@pytest.mark.parametrize("step", small_steps.STEPS)
def test_the_sanitizers_steps(device, step):
    """Also compiles their kernels ahead of the sanitizer, under which that is slow."""
    step(device.type)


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


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP32, marks=pytest.mark.cpu)], ids=name_of)
@pytest.mark.parametrize(
    ("tokens", "width", "experts"),
    [(16384, 768, 8), (8192, 1024, 64), (16384, 768, 128), (8192, 520, 2048), (12345, 1000, 24)],
)
def test_full_sizes(device, tokens, width, experts, dtype):
    check_step(*router_inputs((tokens, width), experts, device, dtype))


@pytest.mark.parametrize(
    ("tokens", "width", "experts", "dtype", "options"),
    [
        (16384, 1024, 64, BF16, {"jitter": 0.01}),
        (16384, 768, 8, FP16, {"jitter": 0.01}),
        (16384, 256, 128, BF16, {"jitter": 0.1, "top_k": 2, "normalize": True}),
        (16384, 256, 64, BF16, {"top_k": 8, "score": "sigmoid", "priority": "gate"}),
        (8192, 256, 256, FP32, {"jitter": 0.1, "top_k": 4, "group_size": 1024}),
    ],
    ids=name_of,
)
def test_full_size_routing_is_right_and_repeats(device, tokens, width, experts, dtype, options):
    x, weight = router_inputs((tokens, width), experts, device, dtype)
    check_step(x, weight, layout="packed", **options)

    def step():
        buffer, routing = sk.route_and_dispatch(x, weight, layout="packed", **options)
        y = sk.combine(buffer, routing)
        loss = y.float().square().sum() + routing.aux_loss + routing.z_loss
        return routing.logits, routing.slot, y, loss, *torch.autograd.grad(loss, (x, weight))

    assert_repeats(step)


@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "experts", "dtype", "options"), LAYERS, ids=name_of
)
def test_full_size_layers_are_right_and_repeat(
    device, tokens, width, hidden, experts, dtype, options
):
    layer, x = layer_and_input((tokens, width), hidden, experts, device, dtype, **options)
    check_layer(layer, x)
    assert_repeats(lambda: grads_of(layer, x))


@pytest.mark.parametrize("options", [{}, TOP_2], ids=name_of)
def test_a_full_size_layer_under_autocast_with_padding_and_a_residual(device, options):
    layer, x = layer_and_input((4096, 512), 512, 8, device, **options)
    mask = (torch.rand(4096) > 0.1).to(device)
    with torch.autocast("cuda", BF16):
        check_layer(layer, x, mask, torch.randn_like(x, requires_grad=True))


@pytest.mark.parametrize(("activation", "top_k"), [("relu", 1), ("swiglu", 2)])
def test_full_size_dropout_on_transposed_weights(device, activation, top_k):
    inputs = ffn_inputs((4096, 512), 512, 8, device, BF16, activation)
    for name in ("w_in", "w_out"):
        inputs[name] = inputs[name].detach().mT.contiguous().mT.requires_grad_()
    check_ffn(inputs, *random_choices((4096,), 8, top_k, device), activation, dropout=0.1)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_full_size_experts_with_idle_ones(device, dtype):
    check_grouped([1001, 0, 7, 2500, 0], 300, 768, 1024, dtype, device, bias=dtype == FP16)


@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("tokens", "width", "hidden", "experts", "top_k"),
    [(304000, 7168, 64, 8, 1), (152000, 7168, 64, 8, 2), (304000, 64, 7168, 8, 1)],
)
def test_a_layer_whose_rows_pass_2_to_the_31_elements(
    device, tokens, width, hidden, experts, top_k
):
    """Only the last tokens have a gradient, so the oracle needs no others."""
    options = {"capacity_factor": None, "top_k": top_k, "activation": "gelu"}
    layer, tail = layer_and_input((256, width), hidden, experts, device, BF16, **options)
    x = torch.randn(tokens, width, device=device, dtype=BF16)
    x[-256:] = tail.detach()
    output = layer(x.requires_grad_()).output[-256:]
    actual = torch.autograd.grad(output, [x, *layer.parameters()], output.detach())

    twins = x64, router, w_in, w_out = [oracle.leaf(t) for t in (tail, *layer.parameters())]
    routing = oracle.route(x64 @ router.T, capacity_factor=None, top_k=top_k, layout="packed")
    y = oracle.expert_ffn(x64, routing, w_in, w_out, activation="gelu")
    expected = torch.autograd.grad(y, twins, output.detach().cpu().double())
    for pair in zip((output, actual[0][-256:], *actual[1:]), (y, *expected), strict=True):
        oracle.assert_close(*pair, 1e-2)


@pytest.mark.xdist_group("large")
def test_weights_of_more_than_2_to_the_31_elements(device):
    experts, last = 2100, ffn_inputs((40, 1024), 1024, 1, device, BF16)
    inputs = {"x": last["x"]}
    for name in ("w_in", "w_out"):
        inputs[name] = torch.zeros(experts, 1024, 1024, device=device, dtype=BF16)
        inputs[name][-1:] = last[name].detach()
    (expert, gate), results = random_choices((40,), 1, 1, device), []
    for tensors in (inputs, last):
        count, trained = len(tensors["w_in"]), [t.requires_grad_() for t in tensors.values()]
        y = sk.expert_ffn(routing=packed(expert + count - 1, gate, count), **tensors)
        grad_x, grad_in, grad_out = torch.autograd.grad(y, trained, y.detach())
        assert not grad_in[:-1].any()
        results.append([y, grad_x, grad_in[-1], grad_out[-1]])
    for pair in zip(*results, strict=True):
        oracle.assert_close(*pair, 1e-2)


@pytest.mark.xdist_group("large")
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
