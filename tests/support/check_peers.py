"""Checks each peer's adapter on the CPU: `TRITON_INTERPRET=1 python -m tests.support.check_peers`.

In a process of its own, since an importable DeepSpeed changes what transformers does.
"""

import torch
import triton

from tests.bench.test_bench_checks import CASES, run_jobs
from tests.support.emulator import interpreter


def first_config(configs, **_):
    """Timing the configs would need a GPU."""
    return lambda jit: triton.runtime.Autotuner(jit, jit.arg_names, configs[:1], [], None, None)


if __name__ == "__main__":
    torch.manual_seed(0)
    interpreter.mend()
    triton.autotune = first_config
    for name in ("megatron", "te-permutation", "megablocks", "deepspeed"):
        for case in CASES:
            run_jobs(name, case)
        print(f"{name} is right")
