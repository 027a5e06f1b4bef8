"""Carries out tasks in this process, and keeps a case's data for its next contender."""

import gc
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._functorch import config as functorch_config

from bench.environment import environment
from bench.peers import autotuning
from bench.results import Machine, Note, Profile, Row
from bench.timing.layers import LayerData
from bench.timing.profile import kernel_times
from bench.timing.suites import FIRST_CONFIG, SUITES, Task
from bench.timing.timer import CannotCapture, make_timer
from bench.timing.workloads import Job, RoutingData


@dataclass
class Outcome:
    rows: list[Row] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)  # of each phase
    _lap: float = field(default_factory=time.monotonic)

    def end_phase(self, name: str) -> None:
        start, self._lap = self._lap, time.monotonic()
        self.seconds[name] = self.seconds.get(name, 0) + self._lap - start


def failure(task: Task, reason: str, kind: str = "failed") -> Note:
    return Note(task.contender, f"{task.suite}: {task.case.label}", kind, reason)


def _explain(task: Task, error: Exception) -> Note:
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    if isinstance(error, ImportError):
        return failure(task, reason, "missing")
    if isinstance(error, torch.OutOfMemoryError):
        return failure(task, "out of memory", "too large")
    traceback.print_exception(error, limit=-6)
    return failure(task, reason)


class Runner:
    """`seconds` of samples go into each figure."""

    def __init__(self, seconds: float, all_configs: bool = False) -> None:
        autotuning.try_all_configs = all_configs
        self.timer = make_timer(seconds)
        self.data: Any = None
        self.tuned_for: Any = None

    def memory(self) -> float:
        """The bytes that tasks side by side may share."""
        self.check_device()
        return torch.cuda.mem_get_info()[1] if self.timer.device.type == "cuda" else 32e9

    def machine(self) -> Machine:
        with self.timer.context():
            rates = self.timer.copy_bandwidth() / 1e9, self.timer.matmul_rate() / 1e12
        return Machine(environment(self.timer.device), *rates)

    def check_device(self) -> None:
        """Raises if a fault or a failed capture has spoilt this process's use of the GPU."""
        torch.rand((), device=self.timer.device).item()

    def release(self) -> None:
        self.data = None
        if self.timer.device.type == "cuda" and torch.cuda.memory_allocated() > 2**29:
            gc.collect()  # slow, but compiled functions can hold tensors in cycles
        torch.cuda.empty_cache()

    def _prepare(self, task: Task) -> None:
        case, has_experts = task.case, SUITES[task.suite].has_experts
        sizes = (case.tokens, case.width, case.experts, case.top_k, case.skewed, task.share)
        if sizes != self.tuned_for:
            autotuning.restart(task.share and slice(task.share[0], None, task.share[1]))
            self.tuned_for = sizes
        kind = LayerData if has_experts else RoutingData
        if not (isinstance(self.data, kind) and self.data.case == case):
            self.release()
            torch.manual_seed(0)
            checked = task.share in (None, FIRST_CONFIG) and not task.profile
            options = {"checked": checked} if has_experts else {}
            self.data = kind(case, self.timer.device, **options)

    def _rows(self, task: Task, job: Job, outcome: Outcome) -> None:
        peak = self.timer.peak_bytes(job.calls[0])
        for mode in self.timer.modes:
            try:
                timing = self.timer.time(job.calls, mode)
            except CannotCapture:
                continue
            names = (job.work, task.case.label, mode, task.contender)
            outcome.rows.append(Row(*names, *timing, job.bytes, job.flops, peak and peak / 1e6))

    def run(self, task: Task) -> Outcome:
        """Notes why a contender fails, so that the rest can go on."""
        outcome = Outcome()
        try:
            with (
                self.timer.context(),
                torch.set_grad_enabled(task.case.training),
                # Donated buffers would forbid timing a compiled backward pass repeatedly.
                functorch_config.patch(donated_buffer=False),
                # Or later cases would fall back to eager.
                torch._dynamo.config.patch(recompile_limit=256),
            ):
                self._prepare(task)
                outcome.end_phase("data")
                for job in SUITES[task.suite].jobs(task.contender, self.data):
                    outcome.end_phase("compile and check")
                    if task.share:
                        job.calls[0]()
                    elif task.profile:
                        times = kernel_times(job.calls[0], self.timer.device)
                        names = (job.work, task.case.label, task.contender)
                        outcome.profiles.append(Profile(*names, times))
                    else:
                        self._rows(task, job, outcome)
                    outcome.end_phase("run")
        except Exception as error:
            outcome.notes.append(_explain(task, error))
            outcome.end_phase("error")
        job = None  # type: ignore[assignment]  # it holds the case's tensors
        if task.share:
            self.release()  # other processes need the memory
        return outcome
