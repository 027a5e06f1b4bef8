"""The experts in plain PyTorch. Everything here reads the offsets on the host."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def _swiglu(hidden: Tensor) -> Tensor:
    first, linear = hidden.chunk(2, dim=-1)
    return F.silu(first) * linear


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "swiglu": _swiglu,
}


def feed_forward(
    linear: Callable[..., Tensor],
    rows: Tensor,
    offsets: Tensor,
    weights: Any,
    activation: str,
    dropout: float,
) -> Tensor:
    """Each expert's network on its run of rows, composed of two calls of a grouped `linear`."""
    hidden = _ACTIVATIONS[activation](linear(rows, weights.w_in, offsets, weights.b_in))
    if dropout:
        hidden = F.dropout(hidden, dropout)
    return linear(hidden, weights.w_out, offsets, weights.b_out)


def grouped_linear(rows: Tensor, weight: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
    """With autograd's own gradients, and so with second derivatives."""
    ends = _ends(offsets, len(rows))
    *runs, unused = rows.split([b - a for a, b in itertools.pairwise([0, *ends, len(rows)])])
    biases = [None] * len(runs) if bias is None else bias.to(rows.dtype)
    results = map(F.linear, runs, weight.to(rows.dtype), biases)
    return torch.cat([*results, unused.new_zeros(len(unused), weight.shape[1])])


def fill_linear(inputs: Any, out: Any) -> None:
    """The op's result, written in place. Idle experts' weights are not read."""
    rows, weight, offsets, bias = inputs
    for expert, run in _runs(offsets, out.out):
        result = torch.mm(rows[run], weight[expert].to(rows.dtype).T, out=out.out[run])
        if bias is not None:
            result += bias[expert]


def fill_linear_grads(inputs: Any, out: Any) -> None:
    """The gradients of `fill_linear`, written in place."""
    rows, weight, offsets, _, grad = inputs
    idle = set(range(len(weight)))
    for expert, run in _runs(offsets, out.grad_rows, len(rows)):
        idle.remove(expert)
        if out.grad_rows is not None:
            torch.mm(grad[run], weight[expert].to(rows.dtype), out=out.grad_rows[run])
        if out.grad_weight is not None and weight.dtype is rows.dtype:
            torch.mm(grad[run].T, rows[run], out=out.grad_weight[expert])
        elif out.grad_weight is not None:
            out.grad_weight[expert] = grad[run].T @ rows[run]
        if out.grad_bias is not None:
            out.grad_bias[expert] = grad[run].sum(0)
    for result in (out.grad_weight, out.grad_bias):
        if result is not None and idle:
            result[list(idle)] = 0


def _ends(offsets: Tensor, length: int) -> list[int]:
    """The offsets within `length` rows, where one below an earlier one counts as that."""
    return list(itertools.accumulate(offsets.clamp(0, length).tolist(), max))


def _runs(offsets: Tensor, out: Tensor | None, length: int = 0) -> Iterator[tuple[int, slice]]:
    """Each busy expert and its rows. Zeroes the unused rows of `out`."""
    ends = _ends(offsets, length if out is None else len(out))
    if out is not None:
        out[ends[-1] :] = 0
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        if end > start:
            yield expert, slice(start, end)
