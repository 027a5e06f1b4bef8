"""Runs the manual's Python samples, each page as one program, and follows its links."""

import re

import pytest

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


def test_the_expert_parallelism_sample(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAMS["expert-parallelism.md"])
    run(*TORCHRUN, "train.py", cwd=tmp_path, timeout=200, **CHECK_GLOO_EXIT)
    assert (tmp_path / "checkpoint" / ".metadata").exists()


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", PAGES[page].read_text()):
        assert (PAGES[page].parent / target).exists(), target
