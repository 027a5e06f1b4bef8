"""Compares `grouped_linear` with a float64 matmul per expert."""

import torch

import switch_kernels as sk
from tests.support import oracle


def check_grouped(sizes, unused, inputs, outputs, dtype, device, grad=None, bias=False):
    offsets = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
    used = sum(sizes)
    rows = torch.randn(used + unused, inputs).to(device, dtype)
    grad = torch.randn(used + unused, outputs).to(rows) if grad is None else grad
    if unused:
        rows[used:], grad[used:] = torch.nan, torch.nan
    weight = torch.randn(len(sizes), outputs, inputs).to(rows).requires_grad_()
    bias = torch.randn(len(sizes), outputs).to(rows).requires_grad_() if bias else None
    out = sk.grouped_linear(rows.requires_grad_(), weight, offsets, bias)
    out.backward(grad)

    rows64, weight64, bias64 = map(oracle.leaf, (rows, weight, bias))
    expected = oracle.grouped_linear(rows64, weight64, sizes, bias64)
    expected.backward(grad.cpu().double())
    tolerance, idle = oracle.tolerance(dtype), torch.tensor(sizes) == 0
    floor = 1 if min(inputs, outputs) < 4 else 0  # a sum of few numbers may cancel
    oracle.assert_close(out, expected, tolerance, "out", floor)
    oracle.assert_close(rows.grad, rows64.grad, tolerance, "grad of rows", floor)
    oracle.assert_close(weight.grad, weight64.grad, tolerance, "grad of weight", floor)
    assert not out[used:].any()
    assert not rows.grad[used:].any()
    assert not weight.grad[idle].any()
    if bias is not None:
        oracle.assert_close(bias.grad, bias64.grad, tolerance, "grad of bias", floor)
        assert not bias.grad[idle].any()
