"""Liger-Kernel's fused MoE. It has only SwiGLU, and waits for the GPU once in each call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from bench.cases import Case
from bench.data import Weights
from bench.peers import autotuning, loading
from bench.peers.layer import LayerContender


def _is_likely(config: Any) -> bool:
    """The configs with the longer steps, less those of the deepest pipeline."""
    step = config.kwargs["BLOCK_K"]
    if "BLOCK_H" in config.kwargs:  # the sum of a token's choices
        return config.kwargs["BLOCK_H"] >= 256 and step in (1, 2, 8)
    is_weight_gradient = "BLOCK_M" in config.kwargs
    return step == (32 if is_weight_gradient else 64) and config.num_stages <= 4


class Liger(LayerContender):
    shares = 6  # each pair of widths takes 88 compilations, or 240 with all its configs

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        super().__init__(case, weights, busiest)
        loading.need_triton(weights.router.device)
        self.function = loading.load("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
        autotuning.adopt(loading.load("liger_kernel.ops.fused_moe_kernels"), _is_likely)

    @staticmethod
    def serves(case: Case) -> bool:
        return case.activation == "swiglu"

    @staticmethod
    def compiles_like(case: Case) -> list[Case]:
        """The matmuls' kernels do not depend on the number of tokens or of experts."""
        precision = "fp16" if case.precision == "fp16" else "bf16"
        return [case.but(precision, name="", tokens=64, experts=case.top_k, capacity_factor=None)]

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        x, w_in, w_out = self.cast(x, *self.weights[1:])
        gate, expert = self.choose(x)
        return (self.function.apply(x, w_in, w_out, expert.int(), gate),)
