"""transformers' experts implementations, and its whole blocks before and after `patch_model`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import switch_kernels as sk
from bench.cases import Case
from bench.data import Weights
from bench.peers.layer import ACTIVATE, LayerContender

_MOST_COPIED_WEIGHTS = 2**32


def _suits_batched_mm(case: Case) -> bool:
    """It copies the weights for every choice, so `generate` uses it only for decoding."""
    return not case.training and case.choices * case.expert_weights <= _MOST_COPIED_WEIGHTS


def _compiles_nothing(case: Case) -> list[Case]:
    return []


class GroupedExperts(LayerContender):
    """The default. It gets 16-bit gates and weights, since fp32 ones take a far slower path."""

    implementation = "grouped_mm"
    compiles_like = staticmethod(_compiles_nothing)

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        from transformers.integrations.moe import use_experts_implementation

        super().__init__(case, weights, busiest)
        gated = case.activation == "swiglu"

        @use_experts_implementation(has_gate=gated)
        class Experts(nn.Module):
            def __init__(self, config: Any) -> None:
                super().__init__()
                self.num_experts = case.experts
                self.act_fn = F.silu if gated else ACTIVATE[case.activation]

        self.experts = Experts(SimpleNamespace(_experts_implementation=self.implementation))

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        x, w_in, w_out = self.cast(x, *self.weights[1:])
        gate, expert = self.choose(x)
        vars(self.experts).update(gate_up_proj=w_in, up_proj=w_in, down_proj=w_out)
        try:
            with torch.autocast(x.device.type, enabled=False):  # which would sum in fp32
                return (self.experts(x, expert, gate),)
        finally:
            vars(self.experts).update(gate_up_proj=None, up_proj=None, down_proj=None)


class BatchedExperts(GroupedExperts):
    implementation = "batched_mm"
    serves = staticmethod(_suits_batched_mm)


class SonicExperts(GroupedExperts):
    implementation = "sonicmoe"

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        from transformers.integrations.sonicmoe import load_sonicmoe_kernel

        load_sonicmoe_kernel()
        super().__init__(case, weights, busiest)

    @staticmethod
    def serves(case: Case) -> bool:
        return case.activation == "swiglu"


def _switch_block(case: Case, weights: Weights) -> tuple[nn.Module, nn.Module]:
    from transformers import SwitchTransformersConfig, SwitchTransformersSparseMLP

    config = SwitchTransformersConfig(
        d_model=case.width,
        d_ff=case.d_ff,
        num_experts=case.experts,
        expert_capacity=case.capacity,
        dense_act_fn=case.activation,
        dropout_rate=0.0,
        router_jitter_noise=0.0,
    )
    with torch.device("meta"):
        block = SwitchTransformersSparseMLP(config)
    state = {"router.classifier.weight": weights.router.detach()}
    for kind, stack in (("wi", weights.w_in), ("wo", weights.w_out)):
        state |= {f"experts.expert_{i}.{kind}.weight": w for i, w in enumerate(stack.detach())}
    block.load_state_dict(state, assign=True)
    return block, block


def _qwen3_block(case: Case, weights: Weights, implementation: str) -> tuple[nn.Module, nn.Module]:
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    config = Qwen3MoeConfig(
        hidden_size=case.width,
        moe_intermediate_size=case.d_ff,
        num_experts=case.experts,
        num_experts_per_tok=case.top_k,
        num_hidden_layers=1,
        norm_topk_prob=False,
        experts_implementation=implementation,
    )
    with torch.device("meta"):
        model = Qwen3MoeModel(config)
    block = model.layers[0].mlp
    block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj = weights
    return model, block


class StockBlock(LayerContender):
    """Qwen3-MoE's block for SwiGLU, and otherwise SwitchTransformers', which has a capacity."""

    implementation = "grouped_mm"
    compiles_like = staticmethod(_compiles_nothing)

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        super().__init__(case, weights, busiest)
        self.drops = case.activation != "swiglu"
        if self.drops:
            self.model, self.block = _switch_block(case, weights)
        else:
            self.model, self.block = _qwen3_block(case, weights, self.implementation)
        self.parameters = list(self.block.train(case.training).parameters())

    @staticmethod
    def serves(case: Case) -> bool:
        return case.top_k == 1 or case.activation == "swiglu"

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        """A training batch is one sequence, and a decode batch has a token per sequence."""
        axis = 0 if self.case.training else 1
        return (self.block(x.unsqueeze(axis)).squeeze(axis),)


class BatchedBlock(StockBlock):
    implementation = "batched_mm"

    @staticmethod
    def serves(case: Case) -> bool:
        return case.activation == "swiglu" and _suits_batched_mm(case)


class PatchedBlock(StockBlock):
    compiles_like = staticmethod(LayerContender.compiles_like)

    def __init__(self, case: Case, weights: Weights, busiest: int) -> None:
        super().__init__(case, weights, busiest)
        sk.hf.patch_model(self.model)
