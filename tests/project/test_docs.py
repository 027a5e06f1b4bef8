"""Runs the manual's Python samples, each page as one program, and follows its links."""

import re

import pytest
import torch
import transformers

from tests.hf.test_switch import Generation, make_batch, make_model
from tests.support.processes import CHECK_GLOO_EXIT, ROOT, TORCHRUN, run

PAGES = {path.name: path for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
PROGRAMS = {
    name: "\n".join(blocks)
    for name, path in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}
SPECIAL = {"hugging-face.md", "expert-parallelism.md"}


@pytest.mark.parametrize("page", sorted(PROGRAMS.keys() - SPECIAL))
def test_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(PROGRAMS[page], names)
    assert names["x"].grad.isfinite().all()


def test_the_hugging_face_sample_on_a_small_model(monkeypatch, capsys):
    class Tokenizer:
        def __call__(self, text, return_tensors):
            return transformers.BatchEncoding({"input_ids": make_batch()["input_ids"]})

        def decode(self, ids):
            return f"{len(ids)} tokens"

    monkeypatch.setattr(Generation, "from_pretrained", lambda name, dtype: make_model().to(dtype))
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: Tokenizer())
    names = {}
    exec(PROGRAMS["hugging-face.md"], names)
    assert names["model"].dtype == torch.bfloat16
    assert "tokens" in capsys.readouterr().out


def test_the_expert_parallelism_sample(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAMS["expert-parallelism.md"])
    run(*TORCHRUN, "train.py", cwd=tmp_path, timeout=200, **CHECK_GLOO_EXIT)
    assert (tmp_path / "checkpoint" / ".metadata").exists()


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", PAGES[page].read_text()):
        assert (PAGES[page].parent / target).exists(), target
