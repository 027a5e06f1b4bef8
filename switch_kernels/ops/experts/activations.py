"""Each activation with its derivatives. The compiler drops whichever a kernel does not use."""

import triton
import triton.language as tl


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a number from 1 to infinity, in two instructions where a division takes six."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def _relu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)


@triton.jit
def _gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With Abramowitz and Stegun's formula 26.2.17 for the normal tail, good to 1e-7.

    It takes half of erf's instructions, and shares its exponential with the derivative.
    """
    density = 0.3989422804 * tl.exp2(x * x * -0.7213475204)
    t = _reciprocal(1.0 + 0.2316419 * tl.abs(x))
    series = 1.781477937 + t * (-1.821255978 + t * 1.330274429)
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * series))
    below = tl.where(x < 0, tail, 1.0 - tail)
    return x * below, below + x * density


@triton.jit
def _times_sigmoid(x: tl.tensor, inner: tl.tensor, slope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x * sigmoid(inner)`, where `slope` is the derivative of `inner`."""
    share = _reciprocal(1.0 + tl.exp2(inner * -1.4426950409))
    value = x * share
    return value, share + value * (1.0 - share) * slope


@triton.jit
def activate(x: tl.tensor, linear: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The hidden state, and its derivatives by x and by `linear`, which only SwiGLU reads."""
    if ACTIVATION == "relu":
        value, slope = _relu(x)
    elif ACTIVATION == "gelu":
        value, slope = _gelu(x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 u)
        cubic = 0.0713548163 * x * x
        value, slope = _times_sigmoid(x, x * (1.5957691216 + cubic), 1.5957691216 + 3.0 * cubic)
    else:
        value, slope = _times_sigmoid(x, x, 1.0)
    linear_slope = value
    if ACTIVATION == "swiglu":
        value, slope = value * linear, slope * linear
    return value, slope, linear_slope
