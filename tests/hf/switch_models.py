"""Small SwitchTransformers models built from a config, and batches for them."""

import copy

import torch
import transformers

import switch_kernels as sk

Generation = transformers.SwitchTransformersForConditionalGeneration
CLASSES = [
    transformers.SwitchTransformersEncoderModel,
    transformers.SwitchTransformersModel,
    Generation,
]


def make_model(kind=Generation, **changes):
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 2}
    layers = {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 4, "expert_capacity": 2}
    sparse = {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    quiet = {"dropout_rate": 0.0, "router_jitter_noise": 0.0, "decoder_start_token_id": 0}
    config = transformers.SwitchTransformersConfig(
        **{**sizes, **layers, **sparse, **quiet, **changes}
    )
    return kind(config)


def make_pair(device="cpu", kind=Generation, **changes):
    stock = make_model(kind, **changes).to(device)
    return stock, sk.hf.patch_model(copy.deepcopy(stock))


def make_batch(device="cpu", kind=Generation):
    mask = torch.arange(10) < torch.tensor([[10], [7], [4]])
    batch = {"input_ids": torch.randint(2, 32, (3, 10)) * mask, "attention_mask": mask.long()}
    if kind is not CLASSES[0]:
        batch["labels" if kind is Generation else "decoder_input_ids"] = torch.randint(32, (3, 9))
    return {name: tensor.to(device) for name, tensor in batch.items()}


def block_of(model):
    return model.encoder.block[1].layer[-1].mlp
