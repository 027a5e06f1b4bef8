"""Small checked steps that reach every kernel. Run this module under a sanitizer."""

import contextlib
import os

import torch

from tests.support.emulator import emulated_gpu
from tests.support.grouped import check_grouped
from tests.support.steps import BF16, FP16, FP32, PAIRS, check_step, router_inputs
from tests.support.strides import offset_by_one


def main(device):
    check_step(*router_inputs((70, 72), 8, device, BF16))
    check_step(*router_inputs((9, 7), 3, device, BF16), layout="packed", fused=False)
    check_step(*router_inputs((70, 24), 8, device, BF16), jitter=0.5)
    mask = torch.arange(36, device=device) % 5 > 0
    check_step(*router_inputs((36, 16), 130, device), mask=mask, group_size=12, priority="gate")
    check_grouped([3, 0, 18], 2, 12, 20, FP16, device)
    for width in (5, 1056):  # the row kernels, in each of their types and widths
        for dtype, other in PAIRS:
            logits = torch.randn(7, 2).to(device).requires_grad_()
            residual = torch.randn(7, width).to(device, other).requires_grad_()
            with torch.autocast(device, dtype, enabled=dtype != FP32):
                check_step(logits, None, residual=residual, capacity=3)
    check_step(*router_inputs((9, 8), 3, device, BF16), lay_out=offset_by_one)
    print("All steps are right.")


if __name__ == "__main__":
    emulate = os.environ.get("TRITON_INTERPRET") == "1"
    torch.manual_seed(0)
    with emulated_gpu() if emulate else contextlib.nullcontext():
        main("cpu" if emulate else "cuda")
