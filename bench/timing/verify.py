"""Checks a contender's result before it is timed.

Contenders drop different tokens, so each is held to the plain formula on the tokens that it kept.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bench.cases import PRECISIONS, Case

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


@torch.enable_grad()
def _dropless_layer(
    case: Case, x: Tensor, weights: Sequence[Tensor], grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's expert, output and gradient, in fp32 and one expert at a time.

    The experts get inputs rounded as the contenders' are. A hidden unit near zero could otherwise
    fall on the other side of the ReLU, where the gradient jumps.
    """

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.detach().to(PRECISIONS[case.precision][2]).float()

    router, w_in, w_out = weights
    x32 = _twin(x)
    gate, expert = (x32 @ router.detach().float().T).softmax(1).max(1)
    out, dx = torch.empty_like(x32), torch.empty_like(x32)
    for index in expert.unique().tolist():
        mine = expert == index
        rows = rounded(x[mine]).requires_grad_()
        result = (rows @ rounded(w_in[index]).T).relu() @ rounded(w_out[index]).T
        out[mine] = result.detach()
        dx[mine] = torch.autograd.grad(result, rows, gate[mine, None] * grad[mine])[0]
    y = gate[:, None] * out
    return expert, y.detach(), dx + torch.autograd.grad(y, x32, grad.float())[0]


def layer_step(
    case: Case, layer: Callable[[Tensor], Sequence[Tensor]], x: Tensor, weights: Sequence[Tensor]
) -> None:
    """Checks the output and x's gradient of a layer with ReLU experts."""
    y = layer(x)[0]
    grad = torch.randn_like(y)
    expert, expected_y, expected_dx = _dropless_layer(case, x, weights, grad)
    kept = _kept(case, y, expert, silent=int((~expected_y.any(1)).sum()))[:, None]
    assert_close("y", y, kept * expected_y)
    if case.training:
        assert_close("dx", torch.autograd.grad(y, x, grad)[0], kept * expected_dx)
