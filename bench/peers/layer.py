"""What the benchmark asks of a whole layer, and the parts that several peers need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from bench.cases import PRECISIONS, Case
from bench.data import Weights


def swiglu(hidden: Tensor) -> Tensor:
    gate, value = hidden.chunk(2, dim=-1)
    return F.silu(gate) * value


ACTIVATE: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "swiglu": swiglu}


class LayerContender(ABC):
    """One way to run a router and its experts. Unless it `drops`, it computes every choice.

    `busiest` is the most tokens that choose one expert.
    """

    drops = False
    shares = 1  # how many processes divide the compiling of its autotuners' configs

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        self.case, self.weights = case, weights
        self.dtype = PRECISIONS[case.precision][2]
        self.parameters: Sequence[Tensor] = weights

    @staticmethod
    def serves(case: Case) -> bool:
        return True

    @staticmethod
    def compiles_like(case: Case) -> list[Case]:
        """Cases, as small as can be, that together compile the kernels of this one."""
        return [case]

    @abstractmethod
    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """The output, and the auxiliary loss if it computes one."""

    def cast(self, *tensors: Tensor) -> list[Tensor]:
        """What autocast would do, for kernels that do not follow it."""
        return [tensor.to(self.dtype) for tensor in tensors]

    def choose(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[T, k]` gates and experts from the cheapest router: 16-bit logits and no loss."""
        probs = F.linear(*self.cast(x, self.weights.router)).softmax(-1, dtype=torch.float32)
        k = self.case.top_k
        gate, expert = probs.max(-1, keepdim=True) if k == 1 else probs.topk(k, sorted=False)
        return gate.to(self.dtype), expert
