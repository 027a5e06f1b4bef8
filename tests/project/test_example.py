"""The language-model example."""

import copy
import re
import sys
from unittest import mock

import pytest
import torch

from examples import train_lm
from switch_kernels.runtime import backend
from tests.support import oracle
from tests.support.processes import CHECK_GLOO_EXIT, TORCHRUN, run


def run_example(folder, *args, launcher=(sys.executable,)):
    """The held-out loss and the unigram entropy."""
    command = (*launcher, train_lm.__file__, *args)
    printed = run(*command, cwd=folder, OMP_NUM_THREADS="1", **CHECK_GLOO_EXIT)
    assert "with the reference" in printed
    assert re.search(r"loss [\d.]+, dropped [\d.]+%, [\d,]+ tokens/s", printed)
    assert (folder / "routing_report.png").read_bytes().startswith(b"\x89PNG")
    return map(float, re.search(r"loss ([\d.]+) nats.* entropy (\d+\.\d+)", printed).groups())


def test_it_learns_on_two_ranks(tmp_path):
    options = ("--top-k", "2", "--balance", "bias")
    loss, entropy = run_example(
        tmp_path, "--steps", "80", "--batch", "8", *options, launcher=TORCHRUN
    )
    assert loss < entropy - 0.4


def test_it_learns_a_named_file(tmp_path):
    options = ("--bf16", "--jitter", "0.01")
    (tmp_path / "text").write_bytes("größer als gedacht. ".encode() * 60)
    loss, entropy = run_example(tmp_path, "text", "--steps", "40", "--batch", "4", *options)
    assert loss < entropy / 2


@pytest.mark.slow
def test_the_default_run_ends_well_below_the_unigram_entropy(tmp_path):
    loss, entropy = run_example(tmp_path)
    assert loss < 0.6 * entropy


def test_a_short_file_is_refused(tmp_path):
    (tmp_path / "text").write_text("short")
    with pytest.raises(ValueError, match="has 5 bytes"):
        train_lm.load_text(tmp_path / "text")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--plot", "missing/plot.png"], "a folder that exists"),
        (["--plot", "."], "must be a file"),
        (["--plot", "plot.txt"], "an image format"),
        (["--top-k", "9"], "top_k"),
        (["--jitter", "1"], "jitter"),
    ],
)
def test_bad_options_are_refused_before_training(args, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train_lm.py", "--steps", "1", *args])
    with pytest.raises(SystemExit):
        train_lm.main()
    printed = capsys.readouterr()
    assert message in printed.err.splitlines()[-1]
    assert "Training" not in printed.out


def test_a_choice_bias_evens_out_the_load_of_top_2():
    def imbalance(balance):
        torch.manual_seed(0)
        model = train_lm.LanguageModel(32, **train_lm.layer_options(2, balance))
        train_lm.train(model, training, 200, 4, torch.device("cpu"))
        return train_lm.imbalance(model.eval()(train_lm.sample(held_out, 64))[2])

    training, held_out = train_lm.load_text(None)
    assert imbalance("bias") < 0.65 * imbalance("none")


@pytest.mark.kernels
def test_bf16_with_jitter_through_the_kernels_follows_the_references_loss(device):
    """The two draw different noise, so they agree only over a stretch of steps."""
    steps, batch, stretch = (300, 16, 50) if device.type == "cuda" else (4, 1, 1)
    model = train_lm.LanguageModel(32, experts=4, jitter=0.01).to(device)
    twin, data = copy.deepcopy(model), train_lm.load_text(None)[0]
    ours = torch.tensor(train_lm.train(model, data, steps, batch, device, bf16=True))
    with mock.patch.object(backend, "runs_kernels", lambda device: False):
        theirs = torch.tensor(train_lm.train(twin, data, steps, batch, device, bf16=True))
    assert not torch.equal(ours, theirs)
    ours, theirs = (losses.view(-1, stretch).mean(1) for losses in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0.01 if stretch > 1 else 2e-3, atol=0)
    if stretch > 1:
        assert ours[-1] < 0.8 * ours[0]


@pytest.mark.kernels
def test_training_steps_through_the_kernels_match_the_reference(device):
    model = train_lm.LanguageModel(width=32, experts=4).to(device)
    twin, data = copy.deepcopy(model), train_lm.load_text(None)[0]

    def step(model, windows):
        task_loss, router_loss, _ = model(windows)
        grads = torch.autograd.grad(task_loss + router_loss, list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.detach().sub_(grad, alpha=0.1)
        return task_loss, router_loss, *grads

    for _ in range(3):
        windows = train_lm.sample(data, 2).to(device)
        with mock.patch.object(backend, "runs_kernels", lambda device: False):
            expected = step(twin, windows)
        for ours, theirs in zip(step(model, windows), expected, strict=True):
            oracle.assert_close(ours, theirs, 2e-4, floor=1e-5)
