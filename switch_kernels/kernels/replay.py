"""Repeats an op's allocations and launches for arguments like those of an earlier call.

Checking and planning cost host time, and depend only on shapes, strides, dtypes, devices,
alignment and plain values. Since a replay repeats only the launches, a function that fills an
op's outputs must do so through its `Launcher` alone. If it launches on a tensor that torch
computed for it, such as a contiguous copy, the call is never replayed.
"""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from switch_kernels.kernels.launch import Launcher
from switch_kernels.runtime import backend

Args = tuple[Any, ...]

_MAX_REPLAYS = 4096
replays: dict[Args, Callable[[Args], Any]] = {}


def run(new_outputs: Callable[..., Any], fill: Callable[..., None], args: Args) -> Any:
    """The outputs of `new_outputs(*args)`, after `fill(launcher, outputs, *args)`."""
    key = (
        fill,
        *[
            (a.shape, a.stride(), a.dtype, a.device, a.data_ptr() & 15)
            if isinstance(a, Tensor)
            else a
            for a in args
        ],
    )
    device = args[0].device
    with backend.device_guard(device):
        if (replay := replays.get(key)) is not None:
            return replay(args)
        out, launcher = new_outputs(*args), Launcher(device)
        fill(launcher, out, *args)
    if (replay := _record(args, out, launcher)) is not None:
        if len(replays) >= _MAX_REPLAYS:
            replays.clear()
        replays[key] = replay
    return out


def _record(args: Args, out: Any, launcher: Launcher) -> Callable[[Args], Any] | None:
    """What repeats the launcher's work on other arguments, if that can be done."""
    outputs = (out,) if isinstance(out, Tensor) else out
    created = [*outputs, *launcher.scratches]
    values = [*created, *args, None]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(set(map(id, tensors))) < len(tensors):
        return None  # one tensor came twice, so its launches do not tell which argument they take
    place = {id(value): index for index, value in enumerate(values)}
    if any(id(tensor) not in place for _, used in launcher.steps for tensor in used):
        return None

    device = launcher.device
    layouts = [(tuple(tensor.shape), tensor.stride(), tensor.dtype) for tensor in created]
    steps = [(step, itemgetter(*[place[id(t)] for t in used])) for step, used in launcher.steps]
    pick_outputs = itemgetter(*range(len(outputs)))
    allocate = torch.empty_strided

    def replay(args: Args) -> Any:
        values: list[Any] = [
            allocate(s, strides, dtype=d, device=device) for s, strides, d in layouts
        ]
        values += args
        values.append(None)
        stream = backend.stream(device)
        for step, pick in steps:
            step(pick(values), stream)
        return pick_outputs(values)

    return replay
