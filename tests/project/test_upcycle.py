"""The upcycling example, on tiny models that are built from a config."""

import re
import sys

import pytest
import torch
import transformers as tf

from examples import upcycle

SIZES = {"vocab_size": 384, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 1}  # the MLPs must matter
CONFIGS = {
    "gpt2": tf.GPT2Config(**SIZES),
    "llama": tf.LlamaConfig(**SIZES, intermediate_size=32),
    "gpt_neox": tf.GPTNeoXConfig(**SIZES, intermediate_size=32),
}
TEXT = "größer als gedacht.\n" * 70


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    tokenizer = tf.ByT5Tokenizer()  # needs no vocabulary
    monkeypatch.setattr(tf.AutoTokenizer, "from_pretrained", lambda name: tokenizer)

    def run(kind, *args):
        tf.AutoModelForCausalLM.from_config(CONFIGS[kind]).save_pretrained("dense")
        monkeypatch.setattr(sys, "argv", ["upcycle.py", "--model", "dense", "--steps", "20", *args])
        upcycle.main()

    return run


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_loss_is_unchanged_then_falls_and_survives_loading(run, kind, tmp_path, capsys):
    run(kind, "text")
    printed = capsys.readouterr()
    dense, upcycled, tuned, loaded = map(float, re.findall(r": +([\d.]+)\n", printed.out))
    assert upcycled == pytest.approx(dense, abs=1.5e-4)
    assert loaded == tuned < dense - 0.02
    assert "20/20" in printed.err
    assert (tmp_path / "upcycled" / "load.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [
        ("gpt_neox", ["text"], "GPTNeoXMLP is neither"),
        ("gpt2", ["missing"], "No such file"),
        ("gpt2", ["text", "--out", "text"], "File exists"),
        ("gpt2", ["--out", "./dense"], "would overwrite"),
    ],
)
def test_bad_arguments_are_refused_before_training(run, kind, args, message, capsys):
    with pytest.raises(SystemExit):
        run(kind, *args)
    printed = capsys.readouterr()
    assert message in printed.err
    assert "upcycled:" not in printed.out


def test_text_files_as_editors_save_them(tmp_path):
    def read(data):
        (tmp_path / "text").write_bytes(data)
        return upcycle.read_windows(tmp_path / "text", tf.ByT5Tokenizer())

    windows = read(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    torch.testing.assert_close(windows, read(TEXT.encode()))
    for encoding in "utf-16", "cp1252":
        with pytest.raises(ValueError, match="save it as UTF-8"):
            read(TEXT.encode(encoding))
    with pytest.raises(ValueError, match="has 6 tokens"):
        read(b"short")
