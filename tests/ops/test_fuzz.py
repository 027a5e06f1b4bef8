"""Seeded random routing steps. `FUZZ_CASES` and `FUZZ_SEED` in the environment run others."""

import math
import os

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.support.grouped import check_grouped
from tests.support.steps import DTYPES, check_step, router_inputs
from tests.support.strides import LAYOUTS

CASES = int(os.environ.get("FUZZ_CASES", 60))
EDGES = [1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]

pytestmark = pytest.mark.kernels


def fuzz(cases):
    def decorate(test):
        settings = hypothesis.settings(
            max_examples=cases,
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate],
        )
        seed = hypothesis.seed(int(os.environ.get("FUZZ_SEED", 0)))
        return seed(settings(hypothesis.given(rng=st.randoms(use_true_random=True))(test)))

    return decorate


def draw_options(rng, tokens, experts, device):
    options = {
        "layout": rng.choice(["padded", "packed"]),
        "priority": rng.choice(["position", "gate"]),
    }
    factors = [0.3, 1, 1.1, 1.25, 2, *[None] * (options["layout"] == "packed")]
    options |= rng.choice(
        [{"capacity_factor": rng.choice(factors)}, {"capacity": rng.randint(1, 5)}]
    )
    # Small groups of many experts would make a buffer that takes the oracle too long.
    sizes = [n for n in range(1, tokens + 1) if tokens % n == 0 and tokens // n * experts < 2000]
    if sizes and rng.random() < 0.4:
        options["group_size"] = rng.choice(sizes)
    if rng.random() < 0.4:
        mask = torch.rand(tokens) < rng.choice([0, 0.5, 0.9])
        options["mask"] = mask.to(device, rng.choice([torch.bool, torch.uint8, torch.int64]))
    return options


def add_hard_values(rng, x, weight, mask):
    """Ties between experts and between tokens, NaN in padding, and one non-finite token."""
    if rng.random() < 0.25:
        x.copy_(x.round())
        weight.copy_((2 * weight).round())
    if len(x) and rng.random() < 0.2:
        x[::2] = x[0].clone()
    if mask is not None:
        x[mask == 0] = math.nan
    if len(x) and rng.random() < 0.2:
        x[rng.randrange(len(x)), rng.randrange(x.shape[1])] = rng.choice(
            [math.nan, math.inf, -math.inf]
        )


@fuzz(CASES)
def test_routing_steps(device, rng):
    torch.manual_seed(rng.getrandbits(32))
    experts = rng.choice([*EDGES, rng.randint(1, 300), rng.choice([257, 1000, 4095, 4096])])
    tokens = rng.choice([0, *EDGES, 48, 96, rng.randint(0, 200)]) % (34 if experts > 300 else 999)
    from_logits = rng.random() < 0.2 and experts < 300
    width = (
        experts
        if from_logits
        else rng.choice([*EDGES, 24, 264]) % (34 if experts > 300 else 999) or 1
    )
    x, weight = router_inputs((tokens, width), experts, device, *rng.choices(DTYPES, k=2))
    options = draw_options(rng, tokens, experts, device)
    add_hard_values(rng, x.detach(), weight.detach(), options.get("mask"))
    bias = residual = None
    if not from_logits and rng.random() < 0.4:
        bias = torch.randn(experts).to(device, rng.choice(DTYPES))
        bias[1::3] = rng.choice([0, -math.inf])
    if rng.random() < 0.4:
        residual = torch.randn(tokens, rng.choice([width, 8, 5])).to(device, rng.choice(DTYPES))

    def lay_out(tensor):
        return rng.choice(LAYOUTS)(tensor) if tensor.numel() and rng.random() < 0.25 else tensor

    x, weight, bias, residual = (
        None if tensor is None else lay_out(tensor.detach()).requires_grad_()
        for tensor in (x, None if from_logits else weight, bias, residual)
    )
    if weight is not None and rng.random() < 0.2:
        options["jitter"] = rng.choice([0.01, 0.5])
    hypothesis.note(f"T={tokens} d={width} N={experts} {x.dtype} {options}")
    check_step(
        x, weight, bias, fused=rng.random() < 0.7, residual=residual, lay_out=lay_out, **options
    )


@fuzz(CASES // 6)
def test_grouped_matmuls(device, rng):
    torch.manual_seed(rng.getrandbits(32))
    sizes = [rng.choice([0, 0, 0, *EDGES]) for _ in range(rng.randint(1, 5))]
    check_grouped(
        sizes, rng.choice([0, 1, 40]), *rng.choices(EDGES, k=2), rng.choice(DTYPES), device
    )
