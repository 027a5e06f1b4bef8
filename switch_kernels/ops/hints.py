"""A hint to the GPU's cache, which changes no result."""

import triton
import triton.language as tl
from triton.language import target_info


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Starts to bring the memory at these valid addresses into L2."""
    if target_info.is_cuda():
        asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(asm, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
