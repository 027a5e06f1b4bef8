"""Keeps measurements, and shows them as a table, JSON and a plot."""

import json
import platform
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from bench.cases import Case


def environment(device: torch.device) -> dict[str, str]:
    """What a figure was measured on, and how."""
    wanted = {"torch", "triton", "transformers", "megatron-core", "deepspeed"}
    found = {
        d.name: d.version for d in reversed(list(metadata.distributions())) if d.name in wanted
    }
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({platform.machine()})"
    command = " ".join(["python -m bench", *sys.argv[1:]])
    return {"device": name, "python": platform.python_version(), **found, "command": command}


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligned Markdown."""
    cells = [["" if cell is None else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def write_json(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")


@dataclass
class Row:
    """One measurement. `speedup` is the fastest other contender's time over this one's."""

    case: Case
    work: str
    mode: str
    contender: str
    microseconds: float
    spread: float
    gb_per_s: float | None
    share_of_copy: float | None
    peak_mb: float | None
    speedup: float | None = None


def _rounded(value: float | None, spec: str) -> str | None:
    return None if value is None else format(value, spec)


@dataclass
class Results:
    device: torch.device
    copy_gb_per_s: float
    rows: list[Row] = field(default_factory=list)
    failures: list[dict[str, str]] = field(default_factory=list)

    def add(self, row: Row) -> None:
        self.rows.append(row)
        race = [r for r in self.rows if (r.case, r.work, r.mode) == (row.case, row.work, row.mode)]
        for runner in race if len(race) > 1 else ():
            best = min(other.microseconds for other in race if other is not runner)
            runner.speedup = best / runner.microseconds

    def save(self, path: Path) -> None:
        write_json(
            path,
            {
                "environment": environment(self.device),
                "copy_gb_per_s": self.copy_gb_per_s,
                "rows": [asdict(row) for row in self.rows],
                "failures": self.failures,
            },
        )

    def title(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name()
        return "CPU timings of the reference path on shrunk cases, which say nothing about a GPU"

    def _races(self, contenders: Sequence[str]) -> dict[str, list[Row]]:
        races: dict[str, list[Row]] = {}
        for row in self.rows:
            if row.contender in contenders and row.speedup:
                where = "" if self.device.type == "cuda" else " on a CPU"
                races.setdefault(f"{row.work}, {row.mode}{where}", []).append(row)
        return races

    def text(self, ours: Sequence[str]) -> str:
        header = ("case", "work", "mode", "contender", "µs", "IQR", "GB/s", "of copy", "peak MB")
        rows = [
            (
                *(row.case.label, row.work, row.mode, row.contender),
                *(_rounded(value, ".1f") for value in (row.microseconds, row.spread, row.gb_per_s)),
                _rounded(row.share_of_copy, ".0%"),
                _rounded(row.peak_mb, ".0f"),
                _rounded(row.speedup, ".2f"),
            )
            for row in sorted(
                self.rows, key=lambda r: (r.case.label, r.work, r.mode, r.microseconds)
            )
        ]
        lines = [table((*header, "vs fastest other"), rows), ""]
        reasons = dict.fromkeys(
            (failure["contender"], failure["reason"]) for failure in self.failures
        )
        lines += [f"Not timed: {contender}: {reason}" for contender, reason in reasons]
        lines.append(f"{self.title()}. A plain copy moves {self.copy_gb_per_s:.0f} GB/s.")
        for name, race in self._races(ours).items():
            speedups = [row.speedup for row in race if row.speedup]
            mean, worst = statistics.geometric_mean(speedups), min(speedups)
            lines.append(
                f"{name}: {mean:.2f}x the fastest other (geometric mean), worst {worst:.2f}x"
            )
        return "\n".join(lines)

    def plot(self, path: Path, ours: Sequence[str]) -> None:
        from matplotlib.figure import Figure

        races = self._races(ours)
        bars = sum(map(len, races.values()))
        figure = Figure(figsize=(9, 1.5 + 0.25 * bars), layout="constrained")
        axes = figure.subplots()
        for name, race in races.items():
            labels = [f"{name}: {row.case.label}" for row in race]
            axes.bar_label(axes.barh(labels, [row.speedup or 0 for row in race]), fmt="%.2fx")
        axes.axvline(1, color="black")
        axes.set_xlabel("speed over the fastest other contender")
        axes.invert_yaxis()
        axes.margins(x=0.1)
        figure.suptitle(self.title())
        figure.savefig(path)
