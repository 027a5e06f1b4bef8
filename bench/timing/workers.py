"""Runs tasks in other processes, so that compiling is parallel and a crash or hang is survived."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from bench.timing.runner import Runner
from bench.timing.suites import Task

_START_SECONDS = 120


class WorkerLost(RuntimeError):
    """The process died or ran out of time."""


def _serve(pipe: Connection, make_runner: Callable[[], Runner]) -> None:
    runner = make_runner()
    pipe.send((None, True))
    with contextlib.suppress(EOFError):
        while True:
            method, args = pipe.recv()
            result, usable = getattr(runner, method)(*args), True
            try:
                runner.check_device()
            except RuntimeError:
                usable = False
            pipe.send((result, usable))


class Worker:
    """A `Runner` in a process of its own, which starts at once."""

    def __init__(self, make_runner: Callable[[], Runner]) -> None:
        # Otherwise Inductor moves Triton's cache, and starts a pool of compilers in each process.
        os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, make_runner), daemon=True)
        self.process.start()
        theirs.close()
        self.started, self.usable = False, True

    def receive(self, seconds: float) -> Any:
        try:
            if not self.pipe.poll(seconds):
                raise WorkerLost(f"took more than {seconds:.0f} s")
            result, self.usable = self.pipe.recv()
        except (EOFError, ConnectionError, WorkerLost) as error:
            self.stop()
            raise WorkerLost(str(error) or "its process died") from error
        self.started = True
        return result

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        if not self.started:
            self.receive(_START_SECONDS)
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.pipe.send((method, args))
        return self.receive(seconds)

    def stop(self) -> None:
        self.usable = False
        self.process.kill()
        self.process.join()


class Relay:
    """Calls one worker at a time. A spare is always starting or ready, to replace a lost one."""

    def __init__(self, make_runner: Callable[[], Runner], seconds: float) -> None:
        self.make_runner, self.seconds = make_runner, seconds
        self.worker, self.spare = Worker(make_runner), Worker(make_runner)

    def call(self, method: str, *args: Any) -> Any:
        if not self.worker.usable:
            self.worker.stop()
            self.worker, self.spare = self.spare, Worker(self.make_runner)
        return self.worker.call(self.seconds, method, *args)

    def close(self) -> None:
        self.worker.stop()
        self.spare.stop()


def compile_in_parallel(
    tasks: list[Task], workers: list[Worker], memory: float, seconds: float
) -> Iterator[Task]:
    """Runs as many tasks at once as fit in `memory`, largest first, and yields each that ends.

    It gives up after `seconds`. Whatever it leaves undone is compiled when it is first timed.
    """
    deadline = time.monotonic() + seconds
    pending = sorted(tasks, key=lambda task: -task.memory)
    busy: dict[Worker, Task | None] = dict.fromkeys(workers)  # a start counts as work
    idle: list[Worker] = []
    try:
        while busy and (pending or any(busy.values())) and time.monotonic() < deadline:
            ready = wait([worker.pipe for worker in busy], deadline - time.monotonic())
            for worker in [worker for worker in busy if worker.pipe in ready]:
                with contextlib.suppress(WorkerLost):
                    worker.receive(0)
                if worker.usable:
                    idle.append(worker)
                else:
                    worker.stop()
                if done := busy.pop(worker):
                    yield done
            for task in list(pending):
                used = sum(running.memory for running in busy.values() if running)
                if idle and (not used or used + task.memory <= memory):
                    pending.remove(task)
                    idle[-1].pipe.send(("run", (task,)))
                    busy[idle.pop()] = task
    finally:
        for worker in workers:
            worker.process.kill()  # all at once: each takes a moment to leave the GPU
        for worker in workers:
            worker.stop()
