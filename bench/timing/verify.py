"""Checks a contender's result before it is timed.

Contenders drop different tokens, so each is held to the plain formula on the tokens that it kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.cases import PRECISIONS, Case
from bench.data import Weights
from bench.peers.layer import ACTIVATE, LayerContender

Step = Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]

_TOLERANCE = 0.06  # the peers' 16-bit routers reach about 0.01, and more on a handful of tokens


def assert_close(name: str, actual: Tensor, expected: Tensor) -> None:
    error = float((actual.detach().float() - expected.detach()).norm())
    if not error <= _TOLERANCE * float(expected.detach().norm()) + 1e-6:
        raise ArithmeticError(f"wrong result: {name} is off by {error / expected.norm():.1%}")


def _kept(case: Case, y: Tensor, expert: Tensor, silent: int = 0) -> Tensor:
    """The tokens with an output. Up to `silent` more may be kept, since their right one is zero."""
    kept, counts = y.detach().any(1), expert.bincount()
    least, most = (int(counts.clamp(max=case.capacity + extra).sum()) for extra in (0, 1))
    if not least - silent <= int(kept.sum()) <= most:  # some peers round the capacity up
        raise ArithmeticError(f"wrong result: kept {int(kept.sum())} tokens, not {least}")
    return kept


def _twin(tensor: Tensor) -> Tensor:
    return tensor.detach().float().requires_grad_()


def routing_step(case: Case, step: Step, x: Tensor, weight: Tensor, expert_out: Tensor) -> None:
    """Stands a factor per expert between the buffer that `step` returns and the one it takes."""
    factors = torch.linspace(1, 3, case.experts, device=x.device)
    if expert_out.ndim == 2:
        factors = torch.ones_like(factors)  # packed rows do not show their expert
    scale = factors[:, None, None] if expert_out.ndim == 3 else 1
    out = (step(x, weight, expert_out)[0] * scale).detach().to(expert_out.dtype)
    _, y, aux_loss = step(x, weight, out.requires_grad_(case.training))

    x32, weight32 = _twin(x), _twin(weight)
    with torch.enable_grad():
        probs = (x32 @ weight32.T).softmax(1)
        gate, expert = probs.max(1)
        expected_y = (_kept(case, y, expert) * gate * factors[expert])[:, None] * x32
        expected_aux = case.experts * probs.mean(0)[expert].mean()
    assert_close("y", y, expected_y)
    assert_close("aux_loss", aux_loss, expected_aux)
    if not case.training:
        return
    grad_y, one = torch.randn_like(y), torch.ones_like(aux_loss)
    grad_buffer = (torch.autograd.grad(y, out, grad_y)[0] * scale).to(out.dtype)
    actual = torch.autograd.grad(step(x, weight, out), (x, weight), (grad_buffer, grad_y, one))
    expected = torch.autograd.grad(
        (expected_y, expected_aux), (x32, weight32), (grad_y.float(), one)
    )
    for name, ours, theirs in zip(("dx", "dW"), actual, expected, strict=True):
        assert_close(name, ours, theirs)


class Expected(NamedTuple):
    """A layer that drops nothing, in fp32. Of `w_in` and `w_out`, only some experts' gradients."""

    expert: Tensor
    y: Tensor
    grad_y: Tensor
    grad_x: Tensor
    grad_router: Tensor
    expert_grads: dict[int, tuple[Tensor, Tensor]]


@torch.enable_grad()
def expected_layer(case: Case, x: Tensor, weights: Weights) -> Expected:
    """Computes one expert at a time, which takes little memory.

    The experts get inputs rounded as the contenders' are. A hidden unit near zero could otherwise
    fall on the other side of the ReLU, where the gradient jumps.
    """
    dtype = PRECISIONS[case.precision][2]
    x32, router = _twin(x), _twin(weights.router)
    gate, expert = (x32 @ router.T).softmax(1).topk(case.top_k)
    queues = expert.flatten().argsort().split(expert.flatten().bincount().tolist())
    grad_y = torch.randn_like(x32).to(dtype).float()
    y, grad_x, grad_gate = torch.zeros_like(x32), torch.zeros_like(x32), torch.zeros_like(gate)
    sampled, expert_grads = (0, len(queues) - 1), {}
    for index, choices in enumerate(queues):
        tokens = choices // case.top_k
        exact = (x.detach()[tokens], weights.w_in.detach()[index], weights.w_out.detach()[index])
        rows, w_in, w_out = (_twin(tensor.to(dtype)) for tensor in exact)
        share = _twin(gate.flatten()[choices])
        out = share[:, None] * (ACTIVATE[case.activation](rows @ w_in.T) @ w_out.T)
        wanted = (rows, share, w_in, w_out) if index in sampled else (rows, share)
        grads = torch.autograd.grad(out, wanted, grad_y[tokens])
        y[tokens] += out.detach()
        grad_x[tokens] += grads[0]
        grad_gate.view(-1)[choices] = grads[1]
        if index in sampled:
            expert_grads[index] = (grads[2], grads[3])
    through_router, grad_router = torch.autograd.grad(gate, (x32, router), grad_gate)
    return Expected(expert, y, grad_y, grad_x + through_router, grad_router, expert_grads)


def layer_step(
    contender: LayerContender, layer: Callable[..., Any], x: Tensor, expected: Expected
) -> None:
    """Checks the output and x's gradient, and the weights' gradients too if nothing is dropped."""
    case, y = contender.case, layer(x)[0]
    kept: Any = 1
    if contender.drops:
        silent = int((~expected.y.any(1)).sum())
        kept = _kept(case, y, expected.expert.flatten(), silent)[:, None]
    assert_close("y", y, kept * expected.y)
    if not case.training:
        return
    inputs = (x,) if contender.drops else (x, *contender.weights)
    grad_x, *grads = torch.autograd.grad(y, inputs, expected.grad_y.to(y.dtype))
    assert_close("dx", grad_x, kept * expected.grad_x)
    if grads:
        assert_close("the router's gradient", grads[0], expected.grad_router)
        for index, (grad_in, grad_out) in expected.expert_grads.items():
            assert_close("w_in's gradient", grads[1][index], grad_in)
            assert_close("w_out's gradient", grads[2][index], grad_out)
