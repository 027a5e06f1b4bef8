"""The router's jitter and the experts' dropout, as functions of a seed, the row and the column.

Each kernel that needs the noise computes it anew, so it is never stored. Philox would take several
times as many instructions as this hash, and would leave those kernels compute-bound.
"""

import triton
import triton.language as tl


@triton.jit
def _times(bits: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return tl.mul(bits, FACTOR, sanitize_overflow=False)


@triton.jit
def _hash(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """32 bits, of which the high ones are well mixed. The factors are those of MurmurHash3."""
    bits = key ^ _times(index.to(tl.uint32), 0x9E3779B9)  # 2^32 over the golden ratio
    bits = _times(bits ^ (bits >> 16), 0x85EBCA6B)
    return _times(bits ^ (bits >> 13), 0xC2B2AE35)


@triton.jit
def _uniform(key: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """A tile of U(2, 4): random bits as a float's mantissa, which costs less than a conversion."""
    bits = _hash(_hash(key.to(tl.uint32, bitcast=True), rows)[:, None], columns[None, :])
    return ((bits >> 9) | 0x40000000).to(tl.float32, bitcast=True)


@triton.jit
def jittered(
    values: tl.tensor, token: tl.tensor, columns: tl.tensor, seed: tl.tensor, jitter: tl.tensor
) -> tl.tensor:
    """A tile of a `[T, d]` matrix times U(1 - jitter, 1 + jitter), in fp32."""
    uniform = _uniform(tl.load(seed), token, columns)
    return values.to(tl.float32) * (uniform * jitter + (1.0 - 3.0 * jitter))


@triton.jit
def dropout_factors(
    rows: tl.tensor, columns: tl.tensor, seed: tl.tensor, dropout: tl.tensor
) -> tl.tensor:
    """0 with probability `dropout`, or else `1 / (1 - dropout)`. Its key is not the jitter's."""
    uniform = _uniform(~tl.load(seed), rows, columns)
    return tl.where(uniform < 2.0 + 2.0 * dropout, 0.0, 1.0 / (1.0 - dropout))
