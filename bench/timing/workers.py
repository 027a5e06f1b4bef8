"""A `Runner` in a process of its own, so that compiling is parallel and a crash is survived."""

import contextlib
import gc
import multiprocessing
import os
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.timing.runner import Runner


class WorkerLost(RuntimeError):
    """The process died or ran out of time."""


def preload(inductor: bool) -> None:
    """Does once what every forked worker would do. Nothing here may start CUDA."""
    # Otherwise Inductor moves Triton's cache, and starts a pool of compilers in each process.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    import torch._dynamo
    from triton.runtime.cache import triton_key

    triton_key()
    if inductor:
        import torch._inductor.compile_fx

        torch._inductor.codecache.torch_key()
    gc.freeze()


def _serve(pipe: Connection, make_runner: Callable[[], Runner]) -> None:
    warnings.simplefilter("ignore", UserWarning)  # the peers' imports print dozens
    runner = make_runner()
    with contextlib.suppress(EOFError):
        while multiprocessing.parent_process().is_alive():  # type: ignore[union-attr]
            if not pipe.poll(5):  # other forks hold the pipe open even if the parent is killed
                continue
            method, args = pipe.recv()
            result, usable = getattr(runner, method)(*args), True
            try:
                runner.check_device()
            except RuntimeError:
                usable = False
            pipe.send((result, usable))


class Worker:
    """Starts at once. `start` is a start method of `multiprocessing`."""

    def __init__(self, make_runner: Callable[[], Runner], start: str) -> None:
        context: Any = multiprocessing.get_context(start)
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, make_runner), daemon=True)
        self.process.start()
        theirs.close()
        self.usable = True
        self.knows: set[str] = set()  # the contenders whose modules it has imported

    def send(self, method: str, *args: Any) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` reports it
            self.pipe.send((method, args))

    def receive(self, seconds: float) -> Any:
        try:
            if not self.pipe.poll(max(0, seconds)):
                raise WorkerLost(f"took more than {seconds:.0f} s")
            result, usable = self.pipe.recv()
        except (EOFError, ConnectionError, WorkerLost) as error:
            self.stop()
            raise WorkerLost(str(error) or "its process died") from error
        if not usable:
            self.stop()
        return result

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        self.send(method, *args)
        return self.receive(seconds)

    def stop(self) -> None:
        self.usable = False
        self.process.kill()
        self.process.join()
