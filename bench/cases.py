"""The shapes and data that every benchmark uses."""

import dataclasses
import random
from dataclasses import dataclass

import torch
from torch import Tensor

import switch_kernels as sk

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The dtypes of x, the weights and the buffer. A buffer narrower than x means autocast.
PRECISIONS = {
    "bf16": (BF16, BF16, BF16),
    "fp32-weight": (BF16, FP32, BF16),
    "autocast": (FP32, FP32, BF16),
    "fp16": (FP16, FP16, FP16),
}


@dataclass(frozen=True)
class Case:
    """Without a capacity factor it is a decode step, forward only. Without d_ff it has no layer."""

    name: str
    tokens: int
    width: int
    experts: int
    capacity_factor: float | None
    d_ff: int | None = None
    precision: str = "bf16"
    skewed: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}, {self.precision}{', skewed' if self.skewed else ''}"

    @property
    def training(self) -> bool:
        return self.capacity_factor is not None

    @property
    def capacity(self) -> int:
        """For contenders that need one: without a factor, enough for every token."""
        return sk.expert_capacity(self.tokens, self.experts, self.capacity_factor or self.experts)

    @property
    def buffer_rows(self) -> int:
        return self.experts * self.capacity if self.training else self.tokens

    def autocast(self, device: torch.device) -> torch.autocast:
        x, _, buffer = PRECISIONS[self.precision]
        return torch.autocast(device.type, buffer, enabled=x != buffer, cache_enabled=False)

    def shrunk(self) -> "Case":
        """Small enough for a CPU."""
        small = dataclasses.replace(
            self,
            tokens=min(self.tokens, 512),
            width=min(self.width, 256),
            experts=min(self.experts, 128),
            d_ff=self.d_ff and min(self.d_ff, 64),
        )
        return dataclasses.replace(small, name=f"{self.name} (shrunk)")


CASES = {
    case.name: case
    for case in (
        Case("decode", 32, 768, 8, None, 3072),
        Case("small", 2048, 512, 16, 1.25, 2048),
        Case("base-8", 16384, 768, 8, 1.25, 3072),
        Case("mid-64", 8192, 1024, 64, 1.25, 4096),
        Case("base-128", 65536, 768, 128, 1.0, 3072),
        Case("wide", 16384, 4096, 64, 2.0, 10240),
        Case("ragged", 12345, 1000, 24, 1.1, 2664),
        Case("many-experts", 65536, 2080, 2048, 1.25),
    )
}


def parse_case(text: str) -> Case:
    """A case's name, or `T,d,N,CF[,d_ff]` with `none` for no capacity."""
    if text in CASES:
        return CASES[text]
    tokens, width, experts, factor, *d_ff = text.split(",")
    sizes = int(tokens), int(width), int(experts)
    case = Case(text, *sizes, None if factor == "none" else float(factor), *map(int, d_ff[:1]))  # type: ignore[arg-type]
    if min(*sizes, case.capacity) < 1 or len(d_ff) > 1:
        raise ValueError(text)
    return case


def random_cases(count: int) -> list[Case]:
    """Shapes that nobody tuned for. Each one's name parses back into it."""
    shapes = [
        (
            int(2 ** random.uniform(9, 16)),
            8 * random.randint(32, 384),
            int(2 ** random.uniform(2, 8)),
        )
        for _ in range(count)
    ]
    return [parse_case(f"{t},{d},{n},{random.choice((1.0, 1.25, 2.0))}") for t, d, n in shapes]


def draw_choices(case: Case, device: torch.device) -> Tensor:
    """An expert for each token: uniform, or by Zipf's law if skewed."""
    popularity = torch.arange(1.0, case.experts + 1, device=device) ** -float(case.skewed)
    return popularity.multinomial(case.tokens, replacement=True)


def draw_weight(case: Case, device: torch.device) -> Tensor:
    """A router weight with rows of unit length."""
    weight = torch.nn.functional.normalize(torch.randn(case.experts, case.width, device=device))
    return weight.to(PRECISIONS[case.precision][1]).requires_grad_(case.training)


def _lead(x: Tensor, weight: Tensor, choice: Tensor) -> Tensor:
    """How far each token's chosen logit is above its others."""
    logits = x @ weight.T
    return logits.gather(1, choice) - logits.scatter(1, choice, -1).amax(1, keepdim=True)


@torch.no_grad()
def draw_tokens(case: Case, weight: Tensor) -> Tensor:
    """Random tokens whose best logit leads by about 1, so that 16-bit routers choose alike."""
    weight, choice = weight.float(), draw_choices(case, weight.device)[:, None]
    x = torch.randn(case.tokens, case.width, device=weight.device)
    for _ in range(3):
        x += (1 - _lead(x, weight, choice)) * weight[choice[:, 0]]
    # At small widths some experts' rows nearly coincide, and their tokens stay close to a tie.
    lead = _lead(x, weight, choice)
    x = torch.where(lead > 0.25, x, x[lead.argmax()])
    return x.to(PRECISIONS[case.precision][0]).requires_grad_(case.training)
