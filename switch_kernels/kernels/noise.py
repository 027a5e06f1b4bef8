"""The router's jitter, as a function of a seed, the token and the column.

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
def jittered(
    values: tl.tensor, token: tl.tensor, columns: tl.tensor, seed: tl.tensor, jitter: tl.tensor
) -> tl.tensor:
    """A tile of a `[T, d]` matrix times U(1 - jitter, 1 + jitter), in fp32."""
    keys = _hash(tl.load(seed).to(tl.uint32, bitcast=True), token)
    bits = _hash(keys[:, None], columns[None, :])
    # As the mantissa of a float in [2, 4), which costs less than a conversion.
    uniform = ((bits >> 9) | 0x40000000).to(tl.float32, bitcast=True)
    return values.to(tl.float32) * (uniform * jitter + (1.0 - 3.0 * jitter))
