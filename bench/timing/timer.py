"""Times calls: with CUDA events and a cold L2 on a GPU, by the clock on a CPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from bench.peers.autotuning import ballast


class Timing(NamedTuple):
    """Microseconds per call: the median, the interquartile range and the host's part."""

    median: float
    spread: float
    host: float = 0.0


class CannotCapture(RuntimeError):
    """The work waits for the GPU, so a CUDA graph cannot hold it."""


Sampler = Callable[[], tuple[float, float]]  # microseconds in all, and on the host


class Timer:
    """Takes samples of each measurement for about `seconds`. A sample runs every call once."""

    modes: tuple[str, ...] = ("eager",)

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device, self.seconds = device, seconds

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """Where all work must be built and timed."""
        return contextlib.nullcontext()

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        """The most memory that the call holds at once, its outputs included."""
        return None

    def copy_bandwidth(self) -> float:
        """Bytes read and written per second by a plain copy of more than any cache holds."""
        source = torch.randn(2**28 if self.device.type == "cuda" else 2**25, device=self.device)
        target = torch.empty_like(source)
        times = [self.time([lambda: target.copy_(source)], mode).median for mode in self.modes]
        return 2e6 * source.nbytes / min(times)

    def matmul_rate(self) -> float:
        """FLOPs per second of a large bf16 matmul on random data."""
        size = 8192 if self.device.type == "cuda" else 512
        a, b = torch.randn(2, size, size, device=self.device, dtype=torch.bfloat16)
        return 2e6 * size**3 / self.time([lambda: a @ b.T], self.modes[-1]).median

    def time(self, calls: Sequence[Callable[[], Any]], mode: str) -> Timing:
        def run() -> None:
            for call in calls:
                call()

        run()
        sample = self._sampler(run, mode)
        sample()
        samples: list[tuple[float, float]] = []
        end = time.perf_counter() + self.seconds
        while len(samples) < 5 or time.perf_counter() < end:
            samples.append(sample())
        whole, host = ([t / len(calls) for t in times] for times in zip(*samples, strict=True))
        low, median, high = statistics.quantiles(whole)
        return Timing(median, high - low, statistics.median(host))

    def _sampler(self, run: Callable[[], None], mode: str) -> Sampler:
        def sample() -> tuple[float, float]:
            start = time.perf_counter()
            run()
            elapsed = 1e6 * (time.perf_counter() - start)
            return elapsed, elapsed

        return sample


class CudaTimer(Timer):
    modes = ("eager", "graph")

    def __init__(self, device: torch.device, seconds: float) -> None:
        super().__init__(device, seconds)
        # Backward runs on its forward's stream, and the default stream cannot be captured.
        self.stream = torch.cuda.Stream()
        self.ballast = ballast()
        torch.cuda.synchronize()

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def _sampler(self, run: Callable[[], None], mode: str) -> Sampler:
        work = self._captured(run) if mode == "graph" else run
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def sample() -> tuple[float, float]:
            self.ballast.sum()  # evicts L2 by reading, which leaves nothing to write back
            if mode == "eager":
                torch.cuda.synchronize()  # or the host would get a head start
            start.record()
            began = time.perf_counter()
            work()
            host = time.perf_counter() - began
            end.record()
            end.synchronize()
            return 1e3 * start.elapsed_time(end), 1e6 * host

        return sample

    def _captured(self, run: Callable[[], None]) -> Callable[[], None]:
        # A sync inside a capture can spoil later measurements, so look for one first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            raise CannotCapture from error
        finally:
            torch.cuda.set_sync_debug_mode("default")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream):
            run()
        return graph.replay


def make_timer(seconds: float) -> Timer:
    """For the GPU if there is one."""
    if torch.cuda.is_available():
        return CudaTimer(torch.device("cuda"), seconds)
    return Timer(torch.device("cpu"), seconds)
