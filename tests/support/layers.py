"""Small layers for tests, and their gradients."""

import torch
from torch import nn

import switch_kernels as sk


def make_layer(device, dtype=None, experts=4, **options):
    """With weights large enough that routing is uneven and outputs are of unit size."""
    layer = sk.SwitchLayer(16, 24, experts, device=device, dtype=dtype, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.25)
    return layer


def grads_of(layer, x, run=None, **kwargs):
    output, loss = (layer if run is None else run)(x, **kwargs)[:2]
    total = output.float().square().sum() + 100 * loss
    return output, loss, *torch.autograd.grad(total, [x, *layer.parameters()])


class Recording(nn.Module):
    def forward(self, rows, offsets):
        self.rows, self.offsets = rows, offsets
        return rows
