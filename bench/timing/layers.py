"""Builds the checked layer steps: `SwitchLayer`, padded experts, and Hugging Face's block."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

import switch_kernels as sk
from bench.cases import PRECISIONS, Case, draw_tokens, draw_weight
from bench.peers import CONTENDERS, OURS
from bench.timing import verify
from bench.timing.workloads import Job, both_directions, prepared

Layer = tuple[Callable[[Tensor], Sequence[Tensor]], Sequence[Tensor]]  # and its parameters

HF_PATCHED = "hf-patched"
HF_CONTENDERS = (HF_PATCHED, "hf-stock")


def _switch_layer(case: Case, router: Tensor, w_in: Tensor, w_out: Tensor) -> Layer:
    layer = sk.SwitchLayer(
        case.width, w_in.shape[1], case.experts, capacity_factor=case.capacity_factor, device="meta"
    )
    weights = {"router.weight": router, "experts.w_in": w_in, "experts.w_out": w_out}
    layer.train(case.training).load_state_dict(weights, assign=True)
    return lambda x: layer(x)[:2], list(layer.parameters())


def _padded_layer(name: str, case: Case, router: Tensor, w_in: Tensor, w_out: Tensor) -> Layer:
    if not case.training and CONTENDERS[name].packs_without_capacity:
        case = dataclasses.replace(case, capacity_factor=case.experts)  # a slot for every token
    contender = CONTENDERS[name](case, router.device)

    def layer(x: Tensor) -> Sequence[Tensor]:
        buffer, (gate, aux_loss, plan) = contender.route_and_dispatch(x, router)
        out = torch.bmm(torch.bmm(buffer, w_in.mT).relu(), w_out.mT)
        return contender.combine(out, gate, plan), 1e-2 * aux_loss

    return layer, (router, w_in, w_out)


def _hf_block(name: str, case: Case, router: Tensor, w_in: Tensor, w_out: Tensor) -> Layer:
    """A training batch is one sequence, and a decode batch has a token per sequence."""
    from transformers import SwitchTransformersConfig, SwitchTransformersSparseMLP

    config = SwitchTransformersConfig(
        d_model=case.width,
        d_ff=w_in.shape[1],
        num_experts=case.experts,
        expert_capacity=case.capacity,
        dropout_rate=0.0,
        router_jitter_noise=0.0,
    )
    with torch.device("meta"):
        block: nn.Module = SwitchTransformersSparseMLP(config).train(case.training)
    weights = {"router.classifier.weight": router.detach()}
    for kind, stack in (("wi", w_in), ("wo", w_out)):
        weights |= {f"experts.expert_{i}.{kind}.weight": w for i, w in enumerate(stack.detach())}
    block.load_state_dict(weights, assign=True)
    if name == HF_PATCHED:
        sk.hf.patch_model(block)
    axis = 0 if case.training else 1
    return lambda x: (block(x.unsqueeze(axis)).squeeze(axis),), list(block.parameters())


def layer_jobs(name: str, case: Case, device: torch.device) -> Iterator[Job]:
    """The whole layer with ReLU experts. The routing contenders get padded `bmm` experts."""
    assert case.d_ff is not None
    router, dtype = draw_weight(case, device), PRECISIONS[case.precision][0]
    weights = [router]
    for shape in ((case.d_ff, case.width), (case.width, case.d_ff)):
        weight = torch.empty(case.experts, *shape, device=device, dtype=dtype)
        weights.append(weight.normal_(std=shape[1] ** -0.5).requires_grad_(case.training))
    if name == OURS:
        layer, parameters = _switch_layer(case, *weights)
    else:
        build = _hf_block if name in HF_CONTENDERS else _padded_layer
        layer, parameters = build(name, case, *weights)
    layer, x = prepared(layer, name, case, device), draw_tokens(case, router)
    verify.layer_step(case, layer, x, weights)
    work = "HF block" if name in HF_CONTENDERS else "layer step"
    yield Job(work, [both_directions(lambda: layer(x), (x, *parameters))])
