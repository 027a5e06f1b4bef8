"""Compiles every Triton variant for one GPU: `python -m tests.support.compile_all ARCH`.

The interpreter accepts code that the compiler rejects, and the two cannot share a process.
"""

import sys

import torch

from bench.audit import cubin
from bench.audit.offline import offline_gpu
from bench.tuning.rules import typical_call, typical_sizes
from switch_kernels.functional import dispatch_with_jitter
from switch_kernels.kernels import tuning
from tests.support.steps import BF16, FP16, FP32


def every_rule():
    for rule in tuning.table:
        assert tuning.find_rule(rule.kernel, rule.split, *typical_sizes(rule)) == rule
        for jitter in (0.0, 0.01):
            typical_call(rule, torch.empty, torch.device("cpu"), jitter=jitter)()


def every_option():
    """The optional tensors, odd sizes, mixed dtypes and the most experts."""
    for tokens, width, experts, dtypes, options in (
        (5, 7, 1, (FP16, BF16), {"layout": "packed"}),
        (300, 40, 24, (BF16, FP32), {"group_size": 100, "priority": "gate"}),
        (16384, 256, 128, (BF16, FP32), {}),
        (300, 40, 4096, (FP16, FP16), {"group_size": 100, "layout": "packed"}),
    ):
        x = torch.empty(tokens, width, dtype=dtypes[0], requires_grad=True)
        weight = torch.empty(width, experts, dtype=dtypes[1], requires_grad=True)
        bias, mask = torch.empty(experts, requires_grad=True), torch.empty(tokens, dtype=torch.bool)
        for jitter in (0.0, 0.01):
            buffer, r = dispatch_with_jitter(x, weight.T, bias, jitter, 1.25, mask=mask, **options)
            outputs = (buffer, r.gate, r.logits, r.prob_sum, r.aux_loss, r.z_loss)
            torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
    weight, offsets = torch.empty(4096, 7, 9), torch.empty(4096, dtype=torch.int32)
    torch.ops.switch_kernels.grouped_matmul(torch.empty(5, 9, dtype=BF16), weight, offsets)


def assert_launched_as_triton_would(launches):
    """The package's direct launch must hand the launcher what `kernel[grid](...)` does."""
    from switch_kernels.kernels.launch import Launcher
    from switch_kernels.kernels.outer import outer_kernel

    left = torch.empty(64, 16)
    tensors, sizes = (left, left.clone(), None, None, None, torch.empty(1, 16, 16)), (64, 1, 0.0)
    constants = {"HEIGHT": 16, "WIDTH": 16, "STRIDES": (16, 16), "ROWS": 16, "COLUMNS": 16}
    constants |= {"DEPTH": 16, "num_stages": 2}
    Launcher(left.device).triton(outer_kernel, 3, tensors, sizes, **constants)
    outer_kernel[(3,)](*tensors, *sizes, enable_fp_fusion=True, **constants)
    assert launches[-1] == launches[-2]


def main(arch):
    launches = []
    with offline_gpu(arch, launches.append):
        every_rule()  # a launch raises if the kernel exceeds the GPU's shared memory
        tuned = {launch.cubin: launch for launch in launches}
        every_option()
        assert_launched_as_triton_would(launches)
    print(*sorted({launch.name for launch in launches}))
    if arch == 90:
        spills = [facts for facts in map(cubin.read, tuned) if facts.spill_bytes]
        assert not spills, spills


if __name__ == "__main__":
    main(int(sys.argv[1]))
