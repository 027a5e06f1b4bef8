"""Arguments for calling the registered ops directly."""

import torch

import switch_kernels as sk
from tests.support.steps import BF16, FP32, router_inputs


def op_samples(device):
    """Valid arguments for every op."""
    x, weight = (tensor.detach() for tensor in router_inputs((2, 5, 8), 3, device))
    buffer, r = sk.route_and_dispatch(x, weight)
    grads = (r.logits, r.expert, r.counts, r.gate, r.logits, r.prob_sum, r.aux_loss, r.z_loss)
    rows, mask = buffer.flatten(0, 1), x[..., 0] > 0
    noise = (torch.tensor(7, dtype=torch.int32, device=device), 0.1)
    return {
        "route": (x, weight, weight[:, 0].clone(), mask, 2, 2, True, False, *noise),
        "route_backward": (x, weight, r.slot, buffer, *noise, True, True, True, *grads),
        "logits_backward": (*grads, BF16),
        "gather": (x, r.token, BF16),
        "combine": (buffer, r.slot.view(2, 5), r.gate, x),
        "combine_backward": (x, buffer, r.gate, r.slot, r.token),
        "grouped_matmul": (rows, torch.randn(3, 4, 8, dtype=FP32).to(device), r.offsets),
        "grouped_outer": (rows, rows.sin(), r.offsets),
    }
