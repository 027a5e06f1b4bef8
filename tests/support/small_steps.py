"""Small checked steps that reach every kernel. Run this module under a sanitizer."""

import contextlib
import itertools
import os

import torch

from tests.support.emulator import emulated_gpu
from tests.support.ffn import check_ffn, check_layer, ffn_inputs, layer_and_input, random_choices
from tests.support.grouped import check_grouped
from tests.support.steps import BF16, FP16, FP32, PAIRS, check_step, router_inputs
from tests.support.strides import offset_by_one


def routing(device):
    check_step(*router_inputs((70, 72), 8, device, BF16))
    check_step(*router_inputs((9, 7), 3, device, BF16), layout="packed", fused=False)
    check_step(*router_inputs((9, 8), 3, device, BF16), lay_out=offset_by_one)


def routing_options(device):
    check_step(*router_inputs((70, 24), 8, device, BF16), jitter=0.5, top_k=3, normalize=True)
    mask = torch.arange(36, device=device) % 5 > 0
    options = {"mask": mask, "group_size": 12, "priority": "gate", "score": "sigmoid"}
    bias = torch.randn(130).to(device) / 10
    check_step(*router_inputs((36, 16), 130, device), choice_bias=bias, **options)


def row_copies(device):
    """The row kernels, in each of their types and widths, for one choice and for two."""
    for width, top_k, (dtype, other) in itertools.product((5, 1056), (1, 2), PAIRS):
        logits = torch.randn(7, 2).to(device).requires_grad_()
        residual = torch.randn(7, width).to(device, other).requires_grad_()
        with torch.autocast(device, dtype, enabled=dtype != FP32):
            check_step(logits, None, residual=residual, capacity=3, top_k=top_k)


def experts(device):
    check_grouped([3, 0, 18], 2, 12, 20, FP16, device, bias=True)
    inputs = ffn_inputs((9, 7), 33, 3, device, FP32, "gelu", bias=True, out=33)
    expert, gate = random_choices((9,), 4, 2, device)  # the fourth expert is no choice
    check_ffn(inputs, expert, gate, "gelu", dropout=0.2, capacity=3)


def layers(device):
    check_layer(*layer_and_input((600, 64), 128, 2, device, BF16, capacity_factor=0.9))
    check_layer(*layer_and_input((40, 16), 1536, 2, device, BF16))  # gathers ahead of its sums
    options = {"top_k": 2, "activation": "swiglu"}
    layer, x = layer_and_input((3, 64), 64, 8, device, BF16, **options)
    check_layer(layer, x, residual=torch.randn_like(x))


STEPS = [routing, routing_options, row_copies, experts, layers]


def main(device):
    for step in STEPS:
        step(device)
    print("All steps are right.")


if __name__ == "__main__":
    emulate = os.environ.get("TRITON_INTERPRET") == "1"
    torch.manual_seed(0)
    with emulated_gpu() if emulate else contextlib.nullcontext():
        main("cpu" if emulate else "cuda")
