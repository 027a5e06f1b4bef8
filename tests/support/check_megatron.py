"""Compares top-k routing with Megatron-Core's, on the reference and the emulated kernels.

In a process of its own, since importable peers change what transformers does.
"""

import contextlib
import typing

import torch
import typing_extensions

import switch_kernels as sk
from bench.peers import loading
from tests.support import oracle
from tests.support.emulator import emulated_gpu

TOKENS, EXPERTS = 70, 16
CASES = [  # top_k, score, normalize, and whether there is a choice bias
    (1, "softmax", False, False),
    (2, "softmax", False, False),
    (4, "softmax", True, False),
    (1, "sigmoid", False, True),
    (3, "sigmoid", True, False),
    (8, "sigmoid", True, True),
]


def theirs(moe, logits, x, scales, top_k, score, normalize, bias):
    gate, chosen = moe.topk_routing_with_score_function(
        logits, top_k, use_pre_softmax=not normalize, score_function=score, expert_bias=bias
    )
    counts = chosen.sum(0)
    _, scores = moe.compute_routing_scores_for_aux_loss(logits, top_k, score)
    aux_loss = moe.switch_load_balancing_loss_func(scores, counts, TOKENS, top_k, EXPERTS, 1.0)
    rows, _, order, *_ = moe.permute(x, chosen, num_out_tokens=TOKENS * top_k)
    y = moe.unpermute(rows * scales, order, x.shape, gate, chosen)
    return counts, rows, y, aux_loss, moe.z_loss_func(logits, 1.0)


def ours(logits, x, scales, top_k, score, normalize, bias):
    options = {"top_k": top_k, "score": score, "normalize": normalize, "choice_bias": bias}
    routing = sk.route_logits(logits, capacity_factor=None, layout="packed", **options)
    rows = sk.dispatch(x, routing)
    y = sk.combine(rows * scales, routing)
    return routing.counts, rows, y, routing.aux_loss, routing.z_loss


def compare(moe, top_k, score, normalize, biased):
    logits, x = (torch.randn(TOKENS, n, requires_grad=True) for n in (EXPERTS, 8))
    bias = torch.randn(EXPERTS) / 10 if biased else None
    arguments = (logits, x, torch.randn(TOKENS * top_k, 8), top_k, score, normalize, bias)
    results = []
    for counts, rows, y, aux_loss, z_loss in (ours(*arguments), theirs(moe, *arguments)):
        grads = torch.autograd.grad(y.square().sum() + 100 * aux_loss + z_loss, (logits, x))
        results.append([counts, rows, y, aux_loss, z_loss, *grads])
    for actual, expected in zip(*results, strict=True):
        oracle.assert_close(actual, expected, 1e-4)


if __name__ == "__main__":
    torch.manual_seed(0)
    vars(typing).setdefault("override", typing_extensions.override)  # new in Python 3.12
    moe = loading.load("megatron.core.transformer.moe.moe_utils")
    for target in (contextlib.nullcontext, emulated_gpu):
        for case in CASES:
            with target():
                compare(moe, *case)
            print(f"{case} agrees")
