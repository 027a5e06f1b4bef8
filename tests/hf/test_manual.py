"""Runs the samples of the manual's Hugging Face page, as one program, on a small model."""

import re
from functools import partial

import transformers

from tests.hf.top_k_models import make_batch, make_model
from tests.support.processes import ROOT


class Tokenizer:
    def __call__(self, text, return_tensors):
        return transformers.BatchEncoding({"input_ids": make_batch()["input_ids"]})

    def decode(self, ids):
        return f"{len(ids)} tokens"


def test_the_samples(fused, monkeypatch, tmp_path, capsys):
    make_model("granitemoe").save_pretrained(tmp_path)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path)
    monkeypatch.setattr(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda _, **options: load(**options)
    )
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda _: Tokenizer())
    page, names = (ROOT / "docs" / "hugging-face.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert "14 tokens" in capsys.readouterr().out
    assert fused == ["swiglu"] * 8
    assert names["model"].config._experts_implementation != "switch_kernels"
