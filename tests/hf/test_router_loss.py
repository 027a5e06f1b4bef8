"""`add_router_loss`, and `from_pretrained` on a model with new layers."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers as tf

import switch_kernels as sk

WIDTH = 16
SIZES = {"vocab_size": 32, "hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}


def make_mlp(**options):
    return sk.SwitchMLP(WIDTH, 32, 4, **{"capacity_factor": 1.0, "aux_loss_weight": 0.5, **options})


def make_llama(kind=tf.LlamaForCausalLM, **options):
    model = kind(tf.LlamaConfig(**SIZES, intermediate_size=32, pad_token_id=0))
    for block in model.model.layers:
        block.mlp = make_mlp(**options)
    return model


def make_batch(lengths=(8, 3), device="cpu"):
    mask = (torch.arange(8) < torch.tensor(lengths)[:, None]).to(device)
    ids = torch.randint(1, 32, mask.shape, device=device) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def by_hand(model, batch):
    """The task loss and the routers' loss of a model without `add_router_loss`."""
    with sk.collect(mask=batch["attention_mask"]) as routed:
        return model(**batch).loss, routed.loss


def assert_same_training(model, loss, twin, expected):
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    grads = [[parameter.grad for parameter in each.parameters()] for each in (model, twin)]
    torch.testing.assert_close(*grads)


def with_twin(model):
    twin = copy.deepcopy(model)
    return sk.hf.add_router_loss(model), twin


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_includes_the_routers_and_padding_takes_no_slot(device, checkpointing):
    model, twin = with_twin(make_llama().to(device))
    if checkpointing:
        model.gradient_checkpointing_enable()
    batches = make_batch(device=device), make_batch((2, 7), device)
    loss = sum(model(**batch).loss for batch in batches)
    assert_same_training(model, loss, twin, sum(sum(by_hand(twin, batch)) for batch in batches))


def test_every_way_to_call_it():
    (model, twin), batch = with_twin(make_llama()), make_batch()
    ids, mask, labels = batch.values()
    embedded = model.get_input_embeddings()(ids)
    losses = [
        model(ids, mask, labels=labels).loss,
        model(ids, mask.float(), labels=labels)["loss"],
        model(inputs_embeds=embedded, attention_mask=mask, labels=labels)[0],
        model(**batch, return_dict=False)[0],
        sk.hf.add_router_loss(model)(**batch).loss,
    ]
    torch.testing.assert_close(losses, [sum(by_hand(twin, batch))] * len(losses))
    assert inspect.signature(model.forward) == inspect.signature(twin.forward)
    assert model.state_dict().keys() == twin.state_dict().keys()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_after_a_step_uses_its_own_weights(clone):
    model, batch = sk.hf.add_router_loss(make_llama()), make_batch()
    loss = model(**batch).loss
    twin = clone(model)
    assert_same_training(twin, twin(**batch).loss, model, loss)


def test_in_eval_the_loss_is_the_tasks_own():
    (model, twin), batch = with_twin(make_llama().eval()), make_batch()
    with sk.collect() as routed:
        loss = model(**batch).loss
    torch.testing.assert_close((loss, routed.loss), by_hand(twin, batch))


@pytest.mark.parametrize("cache", [None, "static"])
def test_generate_with_left_padding(cache):
    model, twin = with_twin(make_llama().eval())
    inputs = {name: value.flip(1) for name, value in make_batch().items() if name != "labels"}
    options = {"max_new_tokens": 3, "cache_implementation": cache, "do_sample": False}
    assert torch.equal(model.generate(**inputs, **options), twin.generate(**inputs, **options))


def test_an_encoder_and_a_decoder_each_get_their_own_mask():
    config = tf.T5Config(vocab_size=32, d_model=WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    config.decoder_start_token_id = 0
    model = tf.T5ForConditionalGeneration(config)
    for stack in model.encoder, model.decoder:
        stack.block[0].layer[-1].DenseReluDense = make_mlp()
    sk.hf.add_router_loss(model)
    for decoder_mask, tokens in (None, 16), (make_batch((2, 7))["attention_mask"], 9):
        with sk.collect() as routed:
            model(**make_batch(), decoder_attention_mask=decoder_mask)
        assert [routing.counts.sum().item() for routing in routed.routings] == [11, tokens]
        assert routed.loss == 0


def test_without_labels_the_loss_goes_to_collect_or_raises():
    (model, twin), batch = with_twin(make_llama()), make_batch()
    inputs = batch["input_ids"], batch["attention_mask"]
    with sk.collect() as routed:
        model(*inputs)
    torch.testing.assert_close(routed.loss, by_hand(twin, batch)[1])
    with pytest.raises(RuntimeError, match="returned no loss"):
        model(*inputs)
    with pytest.raises(RuntimeError, match="outside collect"):
        model.model(*inputs)


def test_a_prepared_mask_needs_collect():
    (model, twin), batch = with_twin(make_llama()), make_batch()
    mask = batch["attention_mask"]
    prepared = {**batch, "attention_mask": (mask[:, None, None] * torch.ones(8, 8).tril()).bool()}
    with pytest.raises(ValueError, match=r"not \[batch, tokens\]"):
        model(**prepared)
    with sk.collect(mask=mask):
        torch.testing.assert_close(model(**prepared).loss, sum(by_hand(twin, batch)))


def test_under_peft():
    model, batch = with_twin(make_llama()), make_batch()
    expected = sum(by_hand(model[1], batch))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    torch.testing.assert_close(peft.get_peft_model(model[0], config)(**batch).loss, expected)


@pytest.mark.parametrize("items", [None, torch.tensor(36)])
def test_compiled(items):
    torch.compiler.reset()
    (model, twin), batch = with_twin(make_llama()), make_batch()
    task_loss, router_loss = by_hand(twin, batch)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    loss = compiled(**batch, num_items_in_batch=items).loss
    assert type(loss) is torch.Tensor
    share = 1 if items is None else 9 / 36
    assert_same_training(model, loss, twin, share * (task_loss + router_loss))


def train_one_step(model, batches, folder, **options):
    """With SGD at a rate of 1, which subtracts the gradient."""
    arguments = tf.TrainingArguments(
        folder,
        max_steps=1,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=len(batches),
        learning_rate=1.0,
        optim="sgd",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    trainer = tf.Trainer(model, arguments, train_dataset=batches, data_collator=lambda one: one[0])
    return trainer.train().training_loss


def test_trainer_counts_the_loss_once_over_accumulation_steps(tmp_path):
    model, twin = with_twin(make_llama())
    batches = [make_batch(lengths) for lengths in ((8, 8), (8, 3), (2, 2), (5, 6))]
    shares = torch.tensor([14, 9, 2, 9]) / 34
    expected = shares @ torch.stack([sum(by_hand(twin, batch)) for batch in batches])
    expected.backward()
    loss = train_one_step(model, batches, tmp_path, gradient_checkpointing=True)
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    torch.testing.assert_close(list(model.parameters()), [p - p.grad for p in twin.parameters()])


@pytest.mark.parametrize("kind", [tf.LlamaForSequenceClassification, tf.LlamaForCausalLM])
@pytest.mark.parametrize("accepts", [True, False])
def test_trainer_scales_both_losses_alike_however_the_model_does(tmp_path, kind, accepts):
    model, batch = make_llama(kind), make_batch()
    if kind is tf.LlamaForSequenceClassification:
        batch["labels"] = torch.tensor([0, 1])
    model.accepts_loss_kwargs = accepts
    task_loss, router_loss = by_hand(model, batch)
    alone = copy.deepcopy(model)
    for block in alone.model.layers:
        block.mlp.aux_loss_weight = 0
    whole, task = (
        train_one_step(sk.hf.add_router_loss(each), [batch] * 4, tmp_path)
        for each in (model, alone)
    )
    assert whole / task == pytest.approx(1 + (router_loss / task_loss).item(), rel=1e-5)


def test_trainer_with_label_smoothing_raises(tmp_path):
    model = sk.hf.add_router_loss(make_llama())
    with pytest.raises(RuntimeError, match="label smoothing"):
        train_one_step(model, [make_batch()], tmp_path, label_smoothing_factor=0.1)


def test_models_that_are_refused():
    with pytest.raises(TypeError, match="PreTrainedModel, got SwitchMLP"):
        sk.hf.add_router_loss(make_mlp())
    with pytest.raises(ValueError, match="has no SwitchMLP"):
        sk.hf.add_router_loss(tf.LlamaModel(tf.LlamaConfig(**SIZES, intermediate_size=32)))


class SwitchLlama(tf.LlamaForCausalLM):
    def __init__(self, config, **options):
        super().__init__(config)
        for block in self.model.layers:
            block.mlp = make_mlp(**options)
        self.post_init()
        sk.hf.add_router_loss(self)


def test_from_pretrained_loads_the_layers_and_refuses_to_leave_them_empty(tmp_path):
    config, batch = tf.LlamaConfig(**SIZES, intermediate_size=32), make_batch()
    model = SwitchLlama(config)
    model.save_pretrained(tmp_path / "switch")
    loaded = SwitchLlama.from_pretrained(tmp_path / "switch").train()
    assert loaded(**batch).loss == model(**batch).loss
    copy.deepcopy(loaded).init_weights()
    with pytest.raises(RuntimeError, match=r"has no router\.bias for"):
        SwitchLlama.from_pretrained(tmp_path / "switch", router_bias=True)
    tf.LlamaForCausalLM(config).save_pretrained(tmp_path / "dense")
    with pytest.raises(RuntimeError, match=r"has no router\.weight.*from_dense"):
        SwitchLlama.from_pretrained(tmp_path / "dense")
