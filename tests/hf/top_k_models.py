"""Small models of the families that use transformers' experts interface, all in one shape."""

import copy

import torch
import transformers

import switch_kernels as sk

WIDTH, HIDDEN, EXPERTS, TOP_K, VOCABULARY = 16, 24, 4, 2, 32

FAMILIES = {
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "head_dim": 8},
    "olmoe": {"num_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
    "deepseek_v3": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": HIDDEN},
        **{"n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
        **{"q_lora_rank": 8, "kv_lora_rank": 8},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    },
    "gpt_oss": {"num_local_experts": EXPERTS, "head_dim": 8},
}


def make_config(family="mixtral", **changes):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    options = {**sizes, **layers, **tokens, "num_experts_per_tok": TOP_K, **FAMILIES[family]}
    return transformers.AutoConfig.for_model(family, **options | changes)


def randomise(module):
    """Weights large enough for the experts to matter, and biases that are not zero."""
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.25)
    return module


def make_model(family="mixtral", implementation="eager", **changes):
    config, build = make_config(family, **changes), transformers.AutoModelForCausalLM.from_config
    return randomise(build(config, experts_implementation=implementation))


def make_pair(device="cpu", family="mixtral", **changes):
    """A stock model that runs its own loop over the experts, and a patched copy."""
    stock = make_model(family, **changes).to(device)
    return stock, sk.hf.patch_model(copy.deepcopy(stock))


def make_batch(device="cpu"):
    ids = torch.randint(2, VOCABULARY, (2, 6)).to(device)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def block_of(model):
    return model.model.layers[0].mlp
