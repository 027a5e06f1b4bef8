"""Compares `grouped_linear` with a float64 matmul per expert."""

import torch

import switch_kernels as sk
from tests.support import oracle


def check_grouped(sizes, unused, inputs, outputs, dtype, device, grad=None):
    offsets = torch.tensor(sizes).cumsum(0).to(device, torch.int32)
    used = sum(sizes)
    rows = torch.randn(used + unused, inputs).to(device, dtype)
    grad = torch.randn(used + unused, outputs).to(rows) if grad is None else grad
    if unused:
        rows[used:], grad[used:] = torch.nan, torch.nan
    weight = torch.randn(len(sizes), outputs, inputs).to(rows).requires_grad_()
    out = sk.grouped_linear(rows.requires_grad_(), weight, offsets)
    out.backward(grad)

    rows64, weight64 = oracle.leaf(rows), oracle.leaf(weight)
    expected = torch.cat(
        [r @ w.T for r, w in zip(rows64[:used].split(sizes), weight64, strict=True)]
    )
    expected.backward(grad[:used].cpu().double())
    tolerance = oracle.tolerance(dtype)
    oracle.assert_close(out[:used], expected, tolerance, "out")
    oracle.assert_close(rows.grad[:used], rows64.grad[:used], tolerance, "grad of rows")
    oracle.assert_close(weight.grad, weight64.grad, tolerance, "grad of weight")
    assert not weight.grad[torch.tensor(sizes) == 0].any()
