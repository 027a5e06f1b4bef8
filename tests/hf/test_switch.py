"""`hf.patch_model` against stock transformers, on small models built from a config."""

import copy
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune

import switch_kernels as sk
from tests.hf.switch_models import CLASSES, Generation, block_of, make_batch, make_model, make_pair
from tests.support import oracle
from tests.support.steps import BF16


def copies_weights(model):
    """Whether a step would stack the experts' weights anew."""
    experts = block_of(model).experts
    return experts._stacked_weights()[0].data_ptr() != experts["expert_0"].wi.weight.data_ptr()


def assert_same_gradients(patched, stock):
    for (name, ours), theirs in zip(patched.named_parameters(), stock.parameters(), strict=True):
        expected = torch.zeros_like(theirs) if theirs.grad is None else theirs.grad
        oracle.assert_close(ours.grad, expected, 1e-3, name, floor=1e-3)


@pytest.mark.parametrize(
    "changes", [{}, {"router_bias": True, "dense_act_fn": "gelu_new"}], ids=str
)
@pytest.mark.parametrize("kind", CLASSES)
def test_outputs_losses_and_gradients_match(device, kind, changes):
    stock, patched = make_pair(device, kind, **changes)
    batch, routings = make_batch(device, kind), []
    block_of(patched).router.register_forward_hook(lambda _, args, out: routings.append(out[1]))
    expected, actual = (model(**batch, output_router_logits=True) for model in (stock, patched))
    assert routings[0].drop_rate > 0
    assert actual.keys() == expected.keys()
    assert any("router_logits" in name for name in actual)
    for name, value in expected.items():
        if isinstance(value, torch.Tensor | tuple):
            torch.testing.assert_close(actual[name], value, rtol=1e-3, atol=2e-4)
    for output in (expected, actual):
        (output.loss if kind is Generation else output[0].sin().sum()).backward()
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_matches(device, beams):
    batch = make_batch(device, CLASSES[0])
    options = {"max_new_tokens": 4, "num_beams": beams, "output_logits": True}
    expected, actual = (
        model.eval().generate(**batch, **options, return_dict_in_generate=True)
        for model in make_pair(device)
    )
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, rtol=1e-3, atol=2e-4)


def test_router_logits_are_recorded_once_if_they_were_before_the_patch():
    model, batch = make_model(), make_batch()
    before = model(**batch, output_router_logits=True)
    after = sk.hf.patch_model(sk.hf.patch_model(model))(**batch, output_router_logits=True)
    torch.testing.assert_close(after.encoder_router_logits, before.encoder_router_logits)


def test_checkpoints_load_in_stock_bit_for_bit(tmp_path):
    stock, patched = make_pair()
    patched.save_pretrained(tmp_path)
    safetensors.torch.save_model(block_of(patched), tmp_path / "block.safetensors")
    assert list(patched.state_dict()) == list(stock.state_dict())
    for saved, expected in (
        (Generation.from_pretrained(tmp_path).state_dict(), stock),
        (safetensors.torch.load_file(tmp_path / "block.safetensors"), block_of(stock)),
    ):
        torch.testing.assert_close(saved, expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_loading_reaches_the_kernels(assign):
    (_, patched), other, batch = make_pair(), make_model(), make_batch()
    patched.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert not copies_weights(patched)
    torch.testing.assert_close(patched(**batch).logits, other(**batch).logits)


def test_parameters_stay_and_an_earlier_optimizer_trains_them():
    model, batch = make_model(expert_capacity=10), make_batch()
    block_of(model).experts["expert_1"].requires_grad_(False)
    stock = copy.deepcopy(model)
    before = [(name, id(p), p.requires_grad) for name, p in model.named_parameters()]
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in (model, stock)]
    assert sk.hf.patch_model(model) is model
    assert [(name, id(p), p.requires_grad) for name, p in model.named_parameters()] == before
    for each, optimizer in [*zip((model, stock), optimizers, strict=True)] * 2:
        optimizer.zero_grad()
        each(**batch).loss.backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert not copies_weights(model)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.to(torch.float64),
        lambda model: model.to("meta").to_empty(device="cpu"),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
)
def test_no_step_copies_weights_after(change):
    assert not copies_weights(change(make_pair()[1]))


def test_replaced_weights_are_used_and_the_old_memory_is_freed():
    (stock, patched), batch = make_pair(), make_batch()
    storage = weakref.ref(block_of(patched).experts._stacked_weights()[0].untyped_storage())
    assert storage() is not None
    for model in (stock, patched):
        for expert in block_of(model).experts.values():
            expert.wi.weight.data = 2 * expert.wi.weight.data
    assert storage() is None
    torch.testing.assert_close(patched(**batch).logits, stock(**batch).logits)
    assert not copies_weights(sk.hf.patch_model(patched))


def test_the_deliberate_differences(device):
    block = block_of(make_pair(device, router_jitter_noise=0.5, expert_capacity=8)[1])
    nn.init.zeros_(block.router.classifier.weight)
    x = torch.randn(2, 8, 16).to(device)
    before, output = x.clone(), block(x)
    output.sum().backward()
    assert torch.equal(x, before)
    assert torch.equal(output, block.eval()(x))  # the jitter reached no expert
    assert not block.experts["expert_3"].wi.weight.grad.any()
    assert block.to(BF16)(x.to(BF16)).dtype == block.router.classifier.weight.dtype == BF16


def test_expert_dropout_follows_the_config():
    block, x = block_of(make_pair(dropout_rate=0.5)[1]), torch.randn(1, 4, 16)
    assert not torch.equal(block(x), block(x))
    assert torch.equal(block.eval()(x), block(x))


def test_a_model_dispatched_by_accelerate():
    from accelerate.hooks import attach_execution_device_hook

    stock, batch = make_model(), make_batch()
    hooked = copy.deepcopy(stock)
    attach_execution_device_hook(hooked, "cpu")
    torch.testing.assert_close(sk.hf.patch_model(hooked)(**batch).logits, stock(**batch).logits)


def test_a_compiled_block():
    (stock, patched), x = make_pair(), torch.randn(2, 8, 16)
    compiled = torch.compile(block_of(patched), backend="aot_eager")
    torch.testing.assert_close(compiled(x), block_of(stock)(x))


def test_trainer_with_bf16_and_gradient_checkpointing(device, tmp_path):
    model, batch = make_pair(device)[1], make_batch()
    before = block_of(model).experts._stacked_weights()[1].clone()
    examples = [{name: tensor[i] for name, tensor in batch.items()} for i in range(3)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        learning_rate=1e-2,
        bf16=True,
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        logging_steps=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=examples)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0]
    assert not torch.equal(block_of(model).experts._stacked_weights()[1], before)
    saved = Generation.from_pretrained(tmp_path / "checkpoint-4").to(device)
    torch.testing.assert_close(saved.state_dict(), model.state_dict(), rtol=0, atol=0)


def quantize(expert):
    expert.wi.weight = nn.Parameter(expert.wi.weight.to(torch.int8), requires_grad=False)


def offload(expert):
    from accelerate import cpu_offload

    cpu_offload(expert, torch.device("cpu"))


WRAPPERS = [
    lambda expert: setattr(expert, "wi", nn.Sequential(expert.wi)),
    lambda expert: expert.wo.register_forward_hook(lambda _, args, out: 2 * out),
    lambda expert: parametrizations.weight_norm(expert.wi),
    lambda expert: prune.random_unstructured(expert.wi, "weight", 0.5),
]


@pytest.mark.parametrize(
    "spoil",
    [
        *WRAPPERS,
        quantize,
        offload,
        lambda expert: setattr(expert, "act", nn.Tanh()),
        lambda expert: setattr(expert.wi, "bias", nn.Parameter(torch.ones(24))),
        lambda expert: setattr(expert, "forward", lambda x: x),
    ],
)
def test_experts_that_cannot_be_kept_leave_the_model_unchanged(spoil):
    model = make_model()
    spoil(model.decoder.block[1].layer[-1].mlp.experts["expert_2"])
    before = [type(m) for m in model.modules()], [p.data_ptr() for p in model.parameters()]
    with pytest.raises(ValueError, match=r"cannot run decoder\.block\.1.*experts"):
        sk.hf.patch_model(model)
    assert (
        [type(m) for m in model.modules()],
        [p.data_ptr() for p in model.parameters()],
    ) == before


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapper_added_after_the_patch_is_not_skipped(wrap):
    model = make_pair()[1]
    wrap(block_of(model).experts["expert_2"])
    with pytest.raises(ValueError, match=r"cannot run experts\.expert_2\.w"):
        model(**make_batch())


def test_other_models_and_old_versions_are_refused(monkeypatch):
    with pytest.raises(ValueError, match="has no SwitchTransformersSparseMLP"):
        sk.hf.patch_model(nn.Linear(2, 2))
    model = make_model()
    monkeypatch.setattr("transformers.__version__", "5.17.0")
    with pytest.raises(RuntimeError, match=r"5\.18 or later, found 5\.17\.0"):
        sk.hf.patch_model(model)
