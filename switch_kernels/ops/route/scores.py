"""From logits to scores and gates, and back.

Both kinds of score are handled as logarithms: the logits themselves for softmax, and their
log-sigmoid. A softmax of those is `score / sum(score)`, and cannot underflow to 0 / 0.
"""

import triton
import triton.language as tl


@triton.jit
def largest(values: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """Each row's largest valid value, where NaN counts as infinity."""
    values = tl.where(values == values, values, float("inf"))
    return tl.max(tl.where(valid, values, -float("inf")), 1)


@triton.jit
def softmax(values: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's probabilities, largest value, largest probability and logsumexp.

    Entries that are not valid count as -inf. A NaN makes its row's probabilities NaN.
    """
    top = largest(values, valid)
    powers = tl.exp(tl.where(valid, values, -float("inf")) - top[:, None])
    power_sum = tl.sum(powers, 1)
    top_prob = 1.0 / power_sum
    return powers * top_prob[:, None], top, top_prob, top + tl.log(power_sum)


@triton.jit
def softmax_grad(probs: tl.tensor, is_top: tl.tensor, grad: tl.tensor) -> tl.tensor:
    """`p * (v - sum(p * v))`. Taking the top entry's v off first keeps that from cancelling."""
    grad -= tl.max(tl.where(is_top, grad, -float("inf")), 1)[:, None]
    return probs * (grad - tl.sum(probs * grad, 1)[:, None])


@triton.jit
def log_scores(logits: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """The scores' logarithms, for softmax up to a constant in each row."""
    if SCORE == "sigmoid":
        logits = tl.where(logits > 0, 0.0, logits) - tl.log(1.0 + tl.exp(-tl.abs(logits)))
    return logits
