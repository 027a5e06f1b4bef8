"""Leaves what a run has found so far as one readable summary and one archive."""

import re
import tarfile
from pathlib import Path

from bench import tables
from bench.gpu_check.running import Verdict
from bench.results import Results

ARCHIVE, SUMMARY = "gpu-check.tar.gz", "summary.md"
_TAIL, _MOST_FAILURES = 15, 40


def overview(verdicts: list[Verdict], folder: Path) -> str:
    """Each stage's verdict, and then its failures or, if it names none, the end of its log."""
    rows, details = [], []
    for stage, outcome, seconds, failures in verdicts:
        log = (folder / f"{stage}.log").read_text(errors="replace")
        totals = re.findall(r"\d+ (?:passed|failed)[^\n]*(?= in [\d.]+s)", log)
        rows.append((stage, outcome, seconds, "; ".join(totals)))
        if lines := failures or log.splitlines()[-_TAIL:] * (outcome != "passed"):
            shown = "\n".join(line[:300] for line in lines[:_MOST_FAILURES])
            details.append(f"From {stage}.log:\n\n```\n{shown}\n```")
    return "\n\n".join([*details, tables.table(("Stage", "Outcome", "Seconds", "Tests"), rows)])


def write(verdicts: list[Verdict], folder: Path, out: Path) -> None:
    parts = ["# GPU check", overview(verdicts, folder)]
    for path in sorted(folder.glob("*.json")):
        parts += [f"## {path.name}", tables.full_report(Results.load(path))]
    out.mkdir(parents=True, exist_ok=True)
    for place in (folder, out):
        (place / SUMMARY).write_text("\n\n".join(parts) + "\n")
    with tarfile.open(out / ARCHIVE, "w:gz") as archive:
        for path in sorted(folder.iterdir()):
            archive.add(path, path.name)
