"""The time of each kernel in a step, from `torch.profiler`."""

import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_STEPS = 5


def _short(name: str) -> str:
    return re.sub(r"void |at::native::|switch_kernels::|\(anonymous namespace\)::", "", name)[:60]


def kernel_times(step: Callable[[], Any], device: torch.device) -> list[tuple[str, float]]:
    """Each launch in order, with its median microseconds. On a CPU, each outermost op."""
    on_gpu = device.type == "cuda"
    step()
    torch.get_device_module(device).synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as trace:
        for _ in range(_STEPS):
            step()
        torch.get_device_module(device).synchronize()
    events = [
        event
        for event in trace.events() or ()
        if (event.device_type == DeviceType.CUDA if on_gpu else event.cpu_parent is None)
    ]
    # Counted from the end, since the profiler can miss the first launches.
    events.sort(key=lambda event: -event.time_range.start)
    launches = -(-len(events) // _STEPS)
    repeats = [events[position::launches] for position in reversed(range(launches))]
    return [
        (
            _short(last.name),
            statistics.median(
                event.time_range.elapsed_us() for event in (last, *rest) if event.name == last.name
            ),
        )
        for last, *rest in repeats
    ]
