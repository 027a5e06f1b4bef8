"""Runs stages within their time, and repeats each failure on the terminal as it happens."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench import ROOT
from bench.gpu_check.stages import SECONDS, Round, Stage

_GRACE_SECONDS = 2  # after an interrupt, for pytest to print its totals


class Verdict(NamedTuple):
    """`outcome` is "passed", "failed" or "out of time". `failures` are lines of the log."""

    stage: str
    outcome: str
    seconds: int
    failures: list[str]


class _Running:
    def __init__(self, name: str, stage: Stage, folder: Path, seconds: float) -> None:
        self.name, self.start, self.log = name, time.monotonic(), folder / f"{name}.log"
        self.failures: list[str] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        env = {**os.environ, "PYTHONUNBUFFERED": "1", **stage.env}
        with self.log.open("a") as file:
            for command in stage.commands:
                try:
                    self.processes.append(
                        subprocess.Popen(
                            [f"{seconds:.0f}" if word == SECONDS else word for word in command],
                            cwd=ROOT,
                            env=env,
                            stdout=file,
                            stderr=file,
                            start_new_session=True,
                        )
                    )
                except FileNotFoundError:
                    print(f"FAILED: found no {command[0]}", file=file, flush=True)
        self.complete = len(self.processes) == len(stage.commands)

    def busy(self) -> bool:
        busy = [process.poll() for process in self.processes].count(None) > 0
        whole_lines = self.log.read_text(errors="replace").split("\n")[:-1]
        for line in [line for line in whole_lines if "FAILED" in line][len(self.failures) :]:
            print(f"{self.name}: {line}", flush=True)
            self.failures.append(line)
        return busy

    def signal(self, number: int) -> None:
        for process in self.processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def verdict(self, late: bool) -> Verdict:
        passed = self.complete and not any(process.returncode for process in self.processes)
        outcome = "out of time" if late else "passed" if passed else "failed"
        return Verdict(self.name, outcome, round(time.monotonic() - self.start), self.failures)


def _run_round(stages: dict[str, Stage], folder: Path, deadline: float) -> Iterator[Verdict]:
    started = [
        _Running(name, stage, folder, deadline - time.monotonic()) for name, stage in stages.items()
    ]
    waiting, late = list(started), False
    try:
        while waiting and time.monotonic() < deadline + _GRACE_SECONDS:
            time.sleep(0.1)
            for stage in [stage for stage in waiting if not stage.busy()]:
                waiting.remove(stage)
                yield stage.verdict(late)
            if time.monotonic() > deadline and not late:
                late = True
                for stage in waiting:
                    stage.signal(signal.SIGINT)
        yield from (stage.verdict(late=True) for stage in waiting)
    finally:
        for stage in started:
            stage.signal(signal.SIGKILL)
            for process in stage.processes:
                process.wait()


def run_rounds(rounds: list[Round], folder: Path, seconds: float) -> Iterator[Verdict]:
    """A round may use the time that later ones are not owed, and a vital one all of it."""
    end, owed = time.monotonic() + seconds, sum(each.seconds for each in rounds)
    scale = seconds / owed
    for share, stages in rounds:
        owed -= share
        vital = any(stage.vital for stage in stages.values())
        deadline = max(end - scale * owed * (not vital), time.monotonic() + scale * share / 2)
        for verdict in _run_round(stages, folder, min(deadline, end)):
            yield verdict
            if vital and verdict.outcome != "passed":
                return
