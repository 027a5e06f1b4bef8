"""What the kernels tell the GPU's schedulers. None of it changes a result."""

import triton
import triton.language as tl
from triton.language import target_info
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_previous_kernel() -> None:
    """Every kernel starts with this, since from Hopper on it is launched while the last one runs.

    That hides the microsecond or two between launches.
    """
    if target_info.cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Starts to bring the memory at these valid addresses into L2."""
    if target_info.is_cuda():
        asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(asm, "=r,l", [addresses], tl.int32, is_pure=False, pack=1)
