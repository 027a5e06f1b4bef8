"""Checks each peer's adapter on the CPU: `TRITON_INTERPRET=1 python -m tests.support.check_peers`.

In a process of its own, since an importable DeepSpeed changes what transformers does.
"""

import torch

from bench.cases import Case
from bench.peers import autotuning
from bench.timing.layers import LayerData
from bench.timing.suites import SUITES
from bench.timing.workloads import RoutingData

CPU = torch.device("cpu")
CASES = [
    Case("dropping", 21, 32, 4, 1.1, 16, skewed=True),
    Case("decode", 6, 32, 4, None, 16, activation="swiglu", training=False),
    Case("autocast", 16, 32, 4, 1.25, 16, "autocast", activation="gelu"),
    Case("top-2", 16, 32, 4, None, 16, "fp16", top_k=2, activation="swiglu"),
]


def check(name, case, device=CPU, suites=SUITES):
    """Builds the contender's jobs, which checks its result, and runs them. Returns their names."""
    works = []
    with torch.set_grad_enabled(case.training):
        for suite in map(SUITES.get, suites):
            if name in suite.contenders and suite.serves(name, case):
                data = (LayerData if suite.has_experts else RoutingData)(case, device)
                for job in suite.jobs(name, data):
                    assert all(t is None or t.isfinite().all() for t in job.calls[0]())
                    works.append(job.work)
    return works


if __name__ == "__main__":
    from tests.support.emulator import interpreter

    torch.manual_seed(0)
    interpreter.mend()
    autotuning.restart(slice(1))  # timing the configs would need a GPU
    for name in ("megatron", "te-permutation", "megablocks", "deepspeed", "te-grouped", "liger"):
        assert [work for case in CASES for work in check(name, case)]
        print(f"{name} is right")
