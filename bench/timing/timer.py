"""Times calls: with CUDA events and a cold L2 on a GPU, by the clock on a CPU."""

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Timing(NamedTuple):
    """Microseconds per call: the median, and the distance between the quartiles."""

    median: float
    spread: float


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
        return 2e6 * source.nbytes / self.time([lambda: target.copy_(source)], "eager").median

    def time(self, calls: Sequence[Callable[[], Any]], mode: str) -> Timing:
        def run() -> None:
            for call in calls:
                call()

        for _ in range(2):
            run()
        sample = self._sampler(run, mode)
        samples: list[float] = []
        end = time.perf_counter() + self.seconds
        while len(samples) < 5 or time.perf_counter() < end:
            samples.append(sample() / len(calls))
        low, median, high = statistics.quantiles(samples)
        return Timing(median, high - low)

    def _sampler(self, run: Callable[[], None], mode: str) -> Callable[[], float]:
        def sample() -> float:
            start = time.perf_counter()
            run()
            return 1e6 * (time.perf_counter() - start)

        return sample


class CudaTimer(Timer):
    modes = ("eager", "graph")

    def __init__(self, device: torch.device, seconds: float) -> None:
        super().__init__(device, seconds)
        # Backward runs on its forward's stream, and the default stream cannot be captured.
        self.stream = torch.cuda.Stream()
        self.ballast = torch.zeros(2**26, device=device)
        torch.cuda.synchronize()

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream)

    def peak_bytes(self, call: Callable[[], Any]) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before

    def _sampler(self, run: Callable[[], None], mode: str) -> Callable[[], float]:
        work = self._captured(run) if mode == "graph" else run
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

        def sample() -> float:
            self.ballast.sum()  # evicts L2 by reading, which leaves nothing to write back
            if mode == "eager":
                torch.cuda.synchronize()  # or the host would get a head start
            start.record()
            work()
            end.record()
            end.synchronize()
            return 1e3 * start.elapsed_time(end)

        return sample

    def _captured(self, run: Callable[[], None]) -> Callable[[], None]:
        # A sync inside a capture can spoil later measurements, so look for one first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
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
