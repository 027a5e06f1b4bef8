"""The shapes that every benchmark uses."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Any

import torch

import switch_kernels as sk

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The dtypes of x, the weights and the buffer. A buffer narrower than x means autocast.
PRECISIONS = {
    "bf16": (BF16, BF16, BF16),
    "fp32-weight": (BF16, FP32, BF16),
    "autocast": (FP32, FP32, BF16),
    "fp16": (FP16, FP16, FP16),
}
_SHRUNK = " (shrunk)"
ACTIVATIONS = ("relu", "gelu", "swiglu")
# What each word after a case's name changes, as in `base-8:swiglu:autocast`.
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"activation": name} for name in ACTIVATIONS},
    **{name: {"precision": name} for name in PRECISIONS},
    "balanced": {"skewed": False},
    "skewed": {"skewed": True},
}


@dataclass(frozen=True)
class Case:
    """A training step, or a decode step that only runs forward. Without d_ff it has no layer."""

    name: str
    tokens: int
    width: int
    experts: int
    capacity_factor: float | None
    d_ff: int | None = None
    precision: str = "bf16"
    skewed: bool = False
    top_k: int = 1
    activation: Any = "relu"
    training: bool = True

    @property
    def label(self) -> str:
        """The name, and each variant that the name does not imply. It parses back."""
        named = CASES.get(self.name.removesuffix(_SHRUNK))
        implied = (named.activation if named else "relu", "bf16", "balanced")
        words = (self.activation, self.precision, "skewed" if self.skewed else "balanced")
        return ":".join([self.name, *(word for word in words if word not in implied)])

    @property
    def choices(self) -> int:
        return self.top_k * self.tokens

    @property
    def hidden(self) -> int:
        """The width of the pre-activation."""
        return (self.d_ff or 0) * (2 if self.activation == "swiglu" else 1)

    @property
    def expert_weights(self) -> int:
        """The number of weights in one expert."""
        return self.width * (self.hidden + (self.d_ff or 0))

    @property
    def capacity(self) -> int:
        """For contenders that need one: without a factor, enough for every token."""
        if self.capacity_factor is None:
            return self.tokens
        return sk.expert_capacity(self.choices, self.experts, self.capacity_factor)

    @property
    def buffer_rows(self) -> int:
        return self.experts * self.capacity if self.capacity_factor else self.choices

    def but(self, *variants: str, **fields: Any) -> "Case":
        for variant in variants:
            fields |= VARIANTS[variant]
        return dataclasses.replace(self, **fields)

    def autocast(self, device: torch.device) -> torch.autocast:
        x, _, buffer = PRECISIONS[self.precision]
        return torch.autocast(device.type, buffer, enabled=x != buffer, cache_enabled=False)

    def shrunk(self) -> "Case":
        """Small enough for a CPU."""
        return self.but(
            name=self.name + _SHRUNK,
            tokens=min(self.tokens, 512),
            width=min(self.width, 256),
            experts=min(self.experts, 128),
            d_ff=self.d_ff and min(self.d_ff, 64),
        )


CASES = {
    case.name: case
    for case in (
        Case("decode", 32, 768, 8, None, 3072, training=False),
        Case("small", 2048, 512, 16, 1.25, 2048),
        Case("base-8", 16384, 768, 8, 1.25, 3072),
        Case("mid-64", 8192, 1024, 64, 1.25, 4096),
        Case("base-128", 65536, 768, 128, 1.0, 3072),
        Case("wide", 16384, 4096, 64, 2.0, 10240),
        Case("ragged", 12345, 1000, 24, 1.1, 2664),
        Case("many-experts", 65536, 2080, 2048, 1.25),
        Case("decode-128", 32, 768, 128, None, 3072, training=False),
        Case("mixtral", 8192, 4096, 8, None, 14336, top_k=2, activation="swiglu"),
        Case("olmoe", 16384, 2048, 64, None, 1024, top_k=8, activation="swiglu"),
        Case("qwen3", 8192, 2048, 128, None, 768, top_k=8, activation="swiglu"),
        Case("qwen3-decode", 8, 2048, 128, None, 768, top_k=8, activation="swiglu", training=False),
    )
}


def _parse_shape(text: str) -> Case:
    tokens, width, experts, factor, *rest = text.split(",")
    sizes = [int(size) for size in (tokens, width, experts, *rest)]
    limit = None if factor in ("none", "decode") else float(factor)
    extra: dict[str, Any] = dict(zip(("d_ff", "top_k"), sizes[3:], strict=False))
    case = Case(text, sizes[0], sizes[1], sizes[2], limit, training=factor != "decode", **extra)
    if min(*sizes, case.capacity) < 1 or len(rest) > 2 or case.top_k > case.experts:
        raise ValueError(text)
    return case


def parse_case(text: str) -> Case:
    """A name or `T,d,N,CF[,d_ff[,k]]`, then any `:variant`. CF may be `none` or `decode`."""
    shape, *variants = text.split(":")
    if not VARIANTS.keys() >= set(variants):
        raise ValueError(text)
    return (CASES.get(shape) or _parse_shape(shape)).but(*variants)


def random_cases(count: int, rng: random.Random) -> list[Case]:
    """Shapes that nobody tuned for."""

    def shape() -> str:
        tokens, experts = int(2 ** rng.uniform(9, 15.5)), int(2 ** rng.uniform(2, 7.5))
        width, d_ff = (8 * rng.randint(32, 384) for _ in range(2))
        return f"{tokens},{width},{experts},{rng.choice((1.0, 1.25, 2.0))},{d_ff}"

    return [parse_case(shape()) for _ in range(count)]
