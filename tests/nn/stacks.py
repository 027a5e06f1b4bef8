"""A small model of `SwitchMLP` blocks, and what the same model gives with explicit plumbing."""

import torch
from torch import nn

import switch_kernels as sk

WIDTH = 16


class Block(nn.Module):
    """Its last op saves tensors and does not depend on the layer, so it starts a recomputation."""

    def __init__(self, **options):
        super().__init__()
        self.norm, self.shared = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        options = {"capacity_factor": 1.0, "aux_loss_weight": 0.5, **options}
        self.mlp = sk.SwitchMLP(WIDTH, 32, 4, **options)

    def forward(self, h):
        return self.mlp(self.norm(h)) + self.shared(h).tanh()


def make_stack(blocks=2, device="cpu", **options):
    return nn.Sequential(*(Block(**options) for _ in range(blocks))).to(device)


def make_batch(device="cpu", lengths=(8, 3)):
    """Tokens that need a gradient, and their mask."""
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    return torch.randn(len(lengths), 8, WIDTH, device=device).requires_grad_(), mask.to(device)


def explicit_loss(stack, h, mask):
    """The whole loss, with each layer called as a `SwitchLayer`."""
    total = 0
    for block in stack:
        output, loss, _ = sk.SwitchLayer.forward(block.mlp, block.norm(h), mask)
        h, total = output + block.shared(h).tanh(), total + loss
    return h.square().mean() + total


def collected_loss(model, h, mask):
    with sk.collect(mask=mask) as routed:
        task_loss = model(h).square().mean()
    return task_loss + routed.loss


def gradients(loss, stack):
    stack.zero_grad()
    loss.backward()
    return {"loss": loss.detach(), **{name: p.grad for name, p in stack.named_parameters()}}


def assert_trains_like_explicit(stack, loss, *batches):
    ours = gradients(loss, stack)
    expected = gradients(sum(explicit_loss(stack, *batch) for batch in batches), stack)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
