"""Whole top-k models, patched, against stock transformers."""

import copy

import peft
import pytest
import torch
import transformers

import switch_kernels as sk
from tests.hf.comparisons import assert_same_generation, assert_same_gradients, assert_same_step
from tests.hf.top_k_models import FAMILIES, WIDTH, block_of, make_batch, make_model, make_pair


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_losses_and_gradients_match(device, fused, family):
    (stock, patched), batch = make_pair(device, family), make_batch(device)
    batch |= {"output_router_logits": True, "use_cache": False}
    expected, actual = (model(**batch) for model in (stock, patched))
    assert fused == ([] if family == "gpt_oss" else ["swiglu"])
    assert patched.config._experts_implementation == "switch_kernels"
    torch.testing.assert_close(dict(actual), dict(expected), rtol=1e-3, atol=2e-4)
    for output in (expected, actual):
        output.loss.backward()
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches(device, family):
    (stock, patched), batch = make_pair(device, family), make_batch(device)
    del batch["labels"]
    assert_same_generation(patched, stock, **batch)
    assert patched.config._experts_implementation == "switch_kernels"


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_fullgraph_compile(device, family):
    (stock, patched), batch = make_pair(device, family), make_batch(device)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    expected, actual = (model(**batch, use_cache=False) for model in (stock, compiled))
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=2e-4)
    for output in (expected, actual):
        output.loss.backward()
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_lora_on_the_experts_parameters(device, family, patch_first):
    (stock, patched), batch = make_pair(device, family), make_batch(device)
    if not patch_first:
        patched = copy.deepcopy(stock)
    plain = stock(**batch).logits
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    adapted = []
    for model in (stock, patched):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        adapted.append(peft.get_peft_model(model, config))
    stock, patched = adapted
    if not patch_first:
        sk.hf.patch_model(patched)
    expected, actual = (model(**batch) for model in adapted)
    assert patched.config._experts_implementation == "switch_kernels"
    assert not torch.allclose(expected.logits, plain, atol=1e-2)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=2e-4)
    for output in (expected, actual):
        output.loss.backward()
    assert_same_gradients(patched, stock)


def test_trainer_in_bf16_with_checkpointing_follows_stock(device, fused, tmp_path):
    batch, losses = make_batch(), []
    examples = [{name: tensor[i] for name, tensor in batch.items()} for i in range(2)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        learning_rate=1e-2,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    for model in make_pair(device):
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        losses.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    assert len(fused) == 2 * 3  # each step runs the block again in backward
    assert losses[1][-1] < losses[1][0]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_bare_block(device, fused):
    stock = block_of(make_model()).to(device)
    patched = sk.hf.patch_model(copy.deepcopy(stock))
    assert_same_step(patched, stock, torch.randn(2, 6, WIDTH).to(device))
    assert fused == ["swiglu"]


def test_an_offloaded_model(fused):
    from accelerate import cpu_offload

    stock, batch = make_model(), make_batch()
    patched = sk.hf.patch_model(cpu_offload(copy.deepcopy(stock), torch.device("cpu")))
    torch.testing.assert_close(patched(**batch).logits, stock(**batch).logits)
    assert fused == ["swiglu"]
