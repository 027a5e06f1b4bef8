"""Seeded random cases. `FUZZ_CASES` and `FUZZ_SEED` in the environment run others."""

import math
import os
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from tests.support.choices import check_choices
from tests.support.ffn import ACTIVATIONS, check_ffn, check_layer, ffn_inputs, layer_and_input
from tests.support.grouped import check_grouped
from tests.support.steps import BF16, DTYPES, FP16, FP32, check_step, router_inputs
from tests.support.strides import LAYOUTS

EDGES = [1, 2, 3, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129]
WIDTHS = [1, 3, 8, 16, 17, 24, 32, 33, 40, 64, 65, 72, 128]

pytestmark = pytest.mark.kernels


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


def draw_choice_options(rng, experts):
    return {
        "top_k": min(experts, rng.choice([1, 1, 1, 2, 2, 3, 4, 8, rng.randint(1, 32)])),
        "score": rng.choice(["softmax", "sigmoid"]),
        "normalize": rng.random() < 0.5,
    }


def draw_choices(rng, tokens, experts, device):
    """Some out of range, some named twice, and gates that tie or are zero."""
    shape, spill = (tokens, rng.choice([1, 1, 2, 3, 5])), rng.choice([0, 1])
    expert = torch.randint(-spill, rng.choice([experts + spill, rng.randint(1, experts)]), shape)
    gate = torch.randn(shape)
    gate = ((4 * gate).round() / 4 + 0.0 if rng.random() < 0.3 else gate).to(device)
    expert = expert.to(device, rng.choice([torch.int32, torch.int64]))
    return expert, gate.to(rng.choice([FP32, *DTYPES])).requires_grad_()


def any_layout(rng):
    return lambda t: rng.choice(LAYOUTS)(t) if t.numel() and rng.random() < 0.25 else t


def draw_autocast(rng, device):
    return torch.autocast(device.type, rng.choice([BF16, FP16]), rng.random() < 0.25)


def routing_step(rng, device):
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

    lay_out = any_layout(rng)
    x, weight, bias, residual = (
        None if tensor is None else lay_out(tensor.detach()).requires_grad_()
        for tensor in (x, None if from_logits else weight, bias, residual)
    )
    if weight is not None and rng.random() < 0.2:
        options["jitter"] = rng.choice([0.01, 0.5])
    options |= draw_choice_options(rng, experts)
    if rng.random() < 0.3:
        options["choice_bias"] = lay_out((torch.randn(experts).round() / 8).to(device))
    hypothesis.note(f"T={tokens} d={width} N={experts} {x.dtype} {options}")
    check_step(
        x, weight, bias, fused=rng.random() < 0.7, residual=residual, lay_out=lay_out, **options
    )


def own_choices(rng, device):
    tokens, experts = rng.choice([0, *EDGES, 48, 96]), rng.choice(EDGES)
    options = draw_options(rng, tokens, experts, device)
    expert, gate = draw_choices(rng, tokens, experts, device)
    hypothesis.note(f"N={experts} {expert.shape} {options}")
    check_choices(expert, gate, experts, **options)


def grouped_matmul(rng, device):
    sizes = [rng.choice([0, 0, 0, *EDGES]) for _ in range(rng.randint(1, 5))]
    arguments = (sizes, rng.choice([0, 1, 40]), *rng.choices(EDGES, k=2), rng.choice(DTYPES))
    hypothesis.note(f"{arguments}")
    check_grouped(*arguments, device, bias=rng.random() < 0.5)


def fused_experts(rng, device):
    tokens, experts = rng.choice([0, *EDGES, 48, 300]), rng.randint(1, 5)
    width, hidden, out = rng.choices(WIDTHS, k=3)
    activation, dropout = rng.choice(ACTIVATIONS), rng.choice([0, 0, 0, 0.25])
    sizes = ((tokens, width), hidden, experts, device, rng.choice(DTYPES), activation)
    inputs = ffn_inputs(*sizes, bias=True, out=hidden if dropout else out)
    inputs["residual"] = torch.randn(tokens, inputs["w_out"].shape[1]).to(
        device, rng.choice(DTYPES)
    )
    for name in rng.sample(["b_in", "b_out", "residual"], rng.randint(0, 3)):
        del inputs[name]
    lay_out = any_layout(rng)
    inputs = {n: lay_out(t.detach()).requires_grad_(rng.random() < 0.85) for n, t in inputs.items()}
    options = draw_options(rng, tokens, experts, device) | {"layout": "packed"}
    if "mask" in options:
        inputs["x"].detach()[options["mask"] == 0] = math.nan
    choices = draw_choices(rng, tokens, experts, device)
    hypothesis.note(f"{sizes} {out=} {dropout=} {choices[0].shape} {list(inputs)} {options}")
    with draw_autocast(rng, device):
        check_ffn(inputs, *choices, activation, dropout=dropout, lay_out=lay_out, **options)


def layer_step(rng, device):
    tokens, experts = rng.choice([0, *EDGES, 48]), rng.choice([1, 2, 3, 4, 5, 8, 17])
    options = draw_options(rng, tokens, experts, device) | draw_choice_options(rng, min(experts, 4))
    del options["layout"]
    mask, lay_out = options.pop("mask", None), any_layout(rng)
    options |= {name: rng.random() < 0.4 for name in ("router_bias", "expert_bias", "balance_bias")}
    options |= {"activation": rng.choice(ACTIVATIONS), "jitter": rng.choice([0, 0, 0, 0.2])}
    sizes = ((tokens, rng.choice(WIDTHS)), rng.choice(WIDTHS), experts, device, rng.choice(DTYPES))
    hypothesis.note(f"{sizes} {options} {mask=}")
    layer, x = layer_and_input(*sizes, **options)
    if rng.random() < 0.15:
        layer.experts.register_forward_hook(lambda *_: None)
    residual = torch.randn_like(x, dtype=rng.choice(DTYPES), requires_grad=True)
    if mask is not None:
        x.detach()[mask == 0] = math.nan
    x = lay_out(x.detach()).requires_grad_()
    with draw_autocast(rng, device):
        check_layer(layer, x, mask, rng.choice([None, residual]), lay_out=lay_out)


# Many small tests, so that workers can share them. On a GPU each case compiles its own kernels.
BATCHES = [*[routing_step] * 8, *[fused_experts] * 5, *[layer_step] * 4]
BATCHES += [own_choices, own_choices, grouped_matmul]


@pytest.mark.parametrize(
    ("batch", "check"),
    [
        pytest.param(batch, check, marks=[pytest.mark.cpu] if batch % 2 else [])
        for batch, check in enumerate(BATCHES)
    ],
)
def test_random_cases(device, target, batch, check):
    cases = int(os.environ.get("FUZZ_CASES", len(BATCHES) if target == "gpu" else 120))

    @hypothesis.seed(batch)
    @hypothesis.settings(
        max_examples=math.ceil(cases / len(BATCHES)),
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(st.integers())
    def run(case):
        rng = random.Random(f"{os.environ.get('FUZZ_SEED', 0)} {batch} {case}")
        torch.manual_seed(rng.getrandbits(32))
        check(rng, device)

    run()
