"""The language-model example."""

import copy
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

from examples import train_lm
from switch_kernels import backend
from tests import oracle


def run_example(folder, *args, launcher=(sys.executable,)):
    """The held-out loss and the unigram entropy."""
    env = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [*launcher, train_lm.__file__, *args]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "with the reference" in done.stdout
    assert re.search(r"loss [\d.]+, dropped [\d.]+%, [\d,]+ tokens/s", done.stderr)
    assert (folder / "routing_report.png").read_bytes().startswith(b"\x89PNG")
    return map(float, re.search(r"loss ([\d.]+) nats.* entropy (\d+\.\d+)", done.stdout).groups())


def test_it_learns_on_two_ranks(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    loss, entropy = run_example(tmp_path, "--steps", "80", "--batch", "8", launcher=torchrun)
    assert loss < entropy - 0.4


def test_it_learns_a_named_file(tmp_path):
    (tmp_path / "text").write_text("größer als gedacht. " * 60)
    loss, entropy = run_example(tmp_path, "text", "--steps", "40", "--batch", "4")
    assert loss < entropy / 2


def test_a_short_file_is_refused(tmp_path):
    (tmp_path / "text").write_text("short")
    with pytest.raises(ValueError, match="has 5 bytes"):
        train_lm.load_text(tmp_path / "text")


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
