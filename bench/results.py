"""Measurements, how they are saved, and who is compared with whom."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

OURS = "switch_kernels"
OWN = {OURS, "composed", "reference", "reference-compiled"}  # never the other side of a ratio


def _compact(value: Any) -> str:
    def rounded(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: rounded(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [rounded(item) for item in value]
        return round(value, 2) if isinstance(value, float) else value

    return json.dumps(rounded(value))


def write_json(path: Path, content: dict[str, Any]) -> None:
    """With a line for each item of each list. A reader never sees half a file."""

    def entry(key: str, value: Any) -> str:
        if not (value and isinstance(value, list)):
            return f' "{key}": {_compact(value)}'
        return f' "{key}": [\n  ' + ",\n  ".join(map(_compact, value)) + "\n ]"

    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text("{\n" + ",\n".join(entry(*item) for item in content.items()) + "\n}\n")
    draft.replace(path)


class Machine(NamedTuple):
    """The rates of a plain copy and of a large bf16 matmul, in the same run as the rows."""

    environment: dict[str, str]
    copy_gb_per_s: float
    matmul_tflop_per_s: float

    @property
    def is_gpu(self) -> bool:
        return not self.environment["device"].startswith("CPU")


class Row(NamedTuple):
    """One measurement. `bytes` and `flops` are the least that the work needs."""

    work: str
    case: str
    mode: str
    contender: str
    microseconds: float
    spread: float
    host_microseconds: float
    bytes: int
    flops: int
    peak_mb: float | None


class Profile(NamedTuple):
    """The microseconds of each launch in a step."""

    work: str
    case: str
    contender: str
    kernels: list[tuple[str, float]]


class Note(NamedTuple):
    """Why a contender was not timed: "missing", "too large", "skipped" or "failed"."""

    contender: str
    where: str
    kind: str
    reason: str


@dataclass
class Results:
    machine: Machine
    rows: list[Row] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def save(self, path: Path) -> None:
        tables = {"rows": self.rows, "profiles": self.profiles, "notes": self.notes}
        write_json(path, {**self.machine._asdict(), "columns": Row._fields, **tables})

    @classmethod
    def load(cls, path: Path) -> "Results":
        return cls.parse(path.read_text())

    @classmethod
    def parse(cls, text: str) -> "Results":
        saved = json.loads(text)
        return cls(
            Machine(*(saved[name] for name in Machine._fields)),
            [Row(*row) for row in saved["rows"]],
            [Profile(*profile) for profile in saved["profiles"]],
            [Note(*note) for note in saved["notes"]],
        )

    def roofline(self, row: Row) -> float:
        """The microseconds that the row's FLOPs take, or its bytes if that is more."""
        _, gb_per_s, tflop_per_s = self.machine
        return max(row.flops / tflop_per_s / 1e6, row.bytes / gb_per_s / 1e3)

    def races(self, work: str, mode: str) -> dict[str, dict[str, Row]]:
        """Each case's rows by contender. One that cannot be captured enters with its eager time."""
        races: dict[str, dict[str, Row]] = {}
        for wanted in dict.fromkeys(("eager", mode)):
            for row in self.rows:
                if (row.work, row.mode) == (work, wanted):
                    races.setdefault(row.case, {})[row.contender] = row
        return {
            case: race for case, race in races.items() if any(r.mode == mode for r in race.values())
        }


def fastest_peer(race: dict[str, Row]) -> Row | None:
    peers = [row for name, row in race.items() if name not in OWN]
    return min(peers, key=lambda row: row.microseconds, default=None)
