"""Compiles for many tasks side by side, and then times them one at a time.

One worker takes the timings, so that a case's contenders share its data. The exception is a
contender under `torch.compile`: it stays with the worker that traced it.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import Any

from bench.results import OWN
from bench.timing.runner import Outcome, Runner, failure
from bench.timing.suites import FIRST_CONFIG, Task
from bench.timing.workers import Worker, WorkerLost

_START_SECONDS = 120
_CONTEXT_BYTES = 1e9  # what a process takes on the GPU before it holds any tensor


class Crew:
    """A task may take `seconds` to time. `count` workers compile, beside the one that times."""

    def __init__(self, make_runner: Callable[[], Runner], count: int, seconds: float) -> None:
        self.make_runner, self.seconds = make_runner, seconds
        for self.start in ("fork", "spawn"):  # a fork cannot use CUDA if its parent has
            self.workers = [Worker(make_runner, self.start) for _ in range(1 + count)]
            try:
                memory = self.workers[0].call(_START_SECONDS, "memory")
                break
            except WorkerLost:
                self.close()
        else:
            raise SystemExit("No worker process could start.")
        self.memory = memory - _CONTEXT_BYTES * len(self.workers)
        self.timer = self.last = self.workers[0]
        self.homes: dict[Task, Worker] = {}  # who finished each compile task

    def compile(self, tasks: list[Task], deadline: float) -> Iterator[tuple[Task, Outcome]]:
        """Yields each compile task that ends. They start in order, ours first, as memory allows."""
        ordered = sorted(tasks, key=lambda task: (task.can_wait, task.contender not in OWN))
        pending = list(dict.fromkeys(each for task in ordered for each in task.compile_tasks()))
        # Meanwhile the worker that times imports each contender, and loads torch's kernels.
        firsts = {(t.suite, t.contender): t for t in reversed(ordered) if not t.is_compiled}
        rehearsals = [
            task._replace(share=FIRST_CONFIG)
            for task in sorted(firsts.values(), key=lambda task: task.contender in OWN)
        ]
        busy: dict[Worker, Task] = {}
        retried: set[Task] = set()
        while time.monotonic() < deadline:
            for worker in self.workers:
                if worker.usable and worker not in busy:
                    queue = rehearsals if worker is self.timer else pending
                    if task := self._take(queue, worker, list(busy.values())):
                        worker.send("run", busy.setdefault(worker, task))
            if not busy:
                break
            ready = wait([worker.pipe for worker in busy], deadline - time.monotonic())
            for worker in [worker for worker in busy if worker.pipe in ready]:
                outcome = self._outcome(worker, task := busy.pop(worker), 0)
                if any(note.kind == "too large" for note in outcome.notes) and task not in retried:
                    retried.add(task)  # the others may have held too much
                    pending.append(task)
                else:
                    self.homes[task] = worker
                yield task, outcome
        for worker in busy.keys() - {self.timer}:
            worker.process.kill()  # all at once: each takes a moment to leave the GPU
        for worker, task in busy.items():
            self._outcome(worker, task, self.seconds)

    def _take(self, queue: list[Task], worker: Worker, running: list[Task]) -> Task | None:
        """One of the next few tasks that fit, and if it can, one that needs no new import."""
        free = self.memory - sum(task.memory for task in running)
        fitting = [task for task in queue if task.memory <= free or not running][
            : len(self.workers)
        ]
        if not fitting:
            return None
        task = next((task for task in fitting if task.contender in worker.knows), fitting[0])
        queue.remove(task)
        worker.knows |= {task.contender} - OWN
        return task

    @staticmethod
    def _outcome(worker: Worker, task: Task, seconds: float) -> Outcome:
        try:
            return worker.receive(seconds)
        except WorkerLost as error:
            return Outcome(notes=[failure(task, str(error))])

    def _turn_to(self, wanted: Worker | None) -> Worker:
        """The wanted worker if it lives, and else the one that times. The last frees its memory."""
        if not self.timer.usable:
            self.workers = [w for w in self.workers if w.usable] or [
                Worker(self.make_runner, self.start)
            ]
            self.timer = self.workers[0]
        worker = wanted if wanted and wanted.usable else self.timer
        if worker is not self.last and self.last.usable:
            with contextlib.suppress(WorkerLost):
                self.last.call(self.seconds, "release")
        self.last = worker
        return worker

    def machine(self) -> Any:
        return self._turn_to(None).call(_START_SECONDS, "machine")

    def run(self, task: Task, deadline: float) -> Outcome:
        homes = [self.homes.get(each) for each in task.compile_tasks()]
        if task.contender not in OWN and None in homes:
            return Outcome(notes=[failure(task, "it was not compiled in time", "skipped")])
        worker = self._turn_to(homes[0] if task.is_compiled else None)
        worker.send("run", task)
        left = deadline - time.monotonic()
        outcome = self._outcome(worker, task, min(self.seconds, left))
        if time.monotonic() >= deadline and not outcome.rows:
            return Outcome(notes=[failure(task, "the run was out of time", "skipped")])
        return outcome

    def close(self) -> None:
        for worker in self.workers:
            worker.process.kill()
        for worker in self.workers:
            worker.stop()
