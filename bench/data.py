"""Draws a case's tokens and weights."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.cases import PRECISIONS, Case


class Weights(NamedTuple):
    """A layer's parameters, which all contenders share."""

    router: nn.Parameter
    w_in: nn.Parameter
    w_out: nn.Parameter


def draw_choices(case: Case, device: torch.device) -> Tensor:
    """`[T, k]` distinct experts for each token: uniform, or by Zipf's law if skewed."""
    popularity = torch.arange(1.0, case.experts + 1, device=device) ** -float(case.skewed)
    return popularity.expand(case.tokens, -1).multinomial(case.top_k)


def draw_weight(case: Case, device: torch.device) -> nn.Parameter:
    """A router weight with rows of unit length."""
    weight = nn.functional.normalize(torch.randn(case.experts, case.width, device=device))
    return nn.Parameter(weight.to(PRECISIONS[case.precision][1]), case.training)


def draw_weights(case: Case, device: torch.device) -> Weights:
    def stack(outputs: int, inputs: int) -> nn.Parameter:
        dtype = PRECISIONS[case.precision][0]
        weight = torch.empty(case.experts, outputs, inputs, device=device, dtype=dtype)
        return nn.Parameter(weight.normal_(std=inputs**-0.5), case.training)

    assert case.d_ff is not None
    router = draw_weight(case, device)
    return Weights(router, stack(case.hidden, case.width), stack(case.width, case.d_ff))


def _leads(x: Tensor, weight: Tensor, choices: Tensor) -> Tensor:
    """How far each chosen logit is above the token's other ones."""
    logits = x @ weight.T
    return logits.gather(1, choices) - logits.scatter(1, choices, -1).amax(1, keepdim=True)


@torch.no_grad()
def draw_tokens(case: Case, weight: Tensor, choices: Tensor | None = None) -> Tensor:
    """Random tokens whose chosen logits lead by 1 or more, so that 16-bit routers choose alike."""
    choices = draw_choices(case, weight.device) if choices is None else choices
    weight = weight.float()
    x = torch.randn(case.tokens, case.width, device=weight.device)
    wanted = 1 + torch.arange(case.top_k, device=x.device) / 4  # unequal, so that gates differ
    for _ in range(3):
        for expert, short in zip(choices.T, (wanted - _leads(x, weight, choices)).T, strict=True):
            x += short[:, None] * weight[expert]
    # At small widths some experts' rows nearly coincide, and their tokens stay close to a tie.
    lead = _leads(x, weight, choices).amin(1, keepdim=True)
    x = torch.where(lead > 0.25, x, x[lead.argmax()])
    return x.to(PRECISIONS[case.precision][0]).requires_grad_(case.training)


@torch.no_grad()
def expert_loads(case: Case, x: Tensor, weight: Tensor) -> Tensor:
    """How many tokens choose each expert."""
    chosen = (x.float() @ weight.float().T).topk(case.top_k).indices
    return chosen.flatten().bincount(minlength=case.experts)
