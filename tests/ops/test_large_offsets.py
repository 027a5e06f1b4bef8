"""Element offsets past 2^31. Most of the memory is never touched, so a CPU hardly pays."""

import pytest
import torch

import switch_kernels as sk
from tests.support import oracle
from tests.support.ffn import check_ffn, ffn_inputs, random_choices
from tests.support.steps import BF16, check_step, logits_for, router_inputs

pytestmark = [pytest.mark.kernels, pytest.mark.xdist_group("large")]


def spread(tensor):
    """The same values, with the first dimension stretched over more than 2^31 elements."""
    if tensor.ndim < 2 or tensor.dtype != BF16:
        return tensor
    stride = 2**31 // (len(tensor) - 2) // 16 * 16 + 16
    memory = torch.UntypedStorage(2 * stride * len(tensor), device=tensor.device)
    view = tensor.new_empty(0).set_(memory, 0, tensor.shape, (stride, *tensor.stride()[1:]))
    return view.copy_(tensor)


@pytest.mark.parametrize("experts", [8, 136])
@pytest.mark.cpu
def test_rows_far_apart(device, experts):
    tensors = (
        *router_inputs((40, 16), experts, device, BF16),
        torch.randn(40, 16).to(device, BF16),
    )
    x, weight, residual = (spread(t.detach()).requires_grad_() for t in tensors)
    check_step(x, weight, residual=residual, lay_out=spread, layout="packed", capacity=40)


def test_experts_far_apart(device):
    rows, weight = torch.randn(20, 12).to(device, BF16), torch.randn(4, 12, 12).to(device, BF16)
    offsets = torch.tensor([5, 10, 15, 20], dtype=torch.int32, device=device)
    expected = torch.bmm(rows.view(4, 5, 12).double(), weight.double().mT).view(20, 12)
    oracle.assert_close(sk.grouped_linear(spread(rows), spread(weight), offsets), expected, 1e-2)


@pytest.mark.parametrize("top_k", [1, 2])
def test_the_fused_experts_on_rows_and_experts_far_apart(device, top_k):
    inputs = ffn_inputs((40, 16), 24, 4, device, BF16, "swiglu", bias=True)
    inputs["residual"] = torch.randn_like(inputs["x"])
    inputs = {name: spread(tensor.detach()).requires_grad_() for name, tensor in inputs.items()}
    check_ffn(inputs, *random_choices((40,), 4, top_k, device), "swiglu", lay_out=spread)


@pytest.mark.slow
def test_the_last_rows_of_a_buffer_past_2_to_the_31(device):
    experts, capacity, width = 3040, 100, 7168
    routing = sk.route_logits(logits_for([experts - 1] * 110, experts, device), capacity=capacity)
    x = torch.randn(110, width).to(device, BF16)
    buffer = sk.dispatch(x, routing)
    assert buffer.numel() > 2**31
    assert torch.equal(buffer[-1], x[:capacity])
    assert not buffer[-2].any()
    y = sk.combine(buffer, routing)
    oracle.assert_close(y[:capacity], routing.gate[:capacity, None] * x[:capacity], 1e-2)
    assert not y[capacity:].any()
