"""Everything the package asks of the machine: which code runs, and on what."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

# One launch, given its tensors and a stream.
Step = Callable[[Sequence[Any], int], None]
# A compiled Triton kernel, which makes a step from a program count and its run-time numbers.
Compiled = Callable[[int, tuple[float, ...]], Step]

_NO_GUARD = contextlib.nullcontext()


class Limits(NamedTuple):
    """What a GPU offers to a launch."""

    capability: tuple[int, int]
    multiprocessors: int
    shared_memory: int


def runs_kernels(device: torch.device) -> bool:
    """Whether tensors on this device run the kernels and not the reference."""
    return device.type == "cuda"


@functools.cache
def extension() -> ModuleType:
    """The compiled CUDA C++ module."""
    try:
        return importlib.import_module("switch_kernels._C")
    except ImportError as error:
        raise RuntimeError(
            f"switch_kernels cannot load its CUDA extension ({error}). It is built on Linux by "
            "`pip install .`, or by `pip install -e .` if you import the package from a checkout. "
            "See docs/installation.md."
        ) from error


@functools.cache
def limits(device: torch.device) -> Limits:
    """The limits of a GPU that the kernels support."""
    gpu = torch.cuda.get_device_properties(device)
    if torch.version.hip or gpu.major < 8:
        raise RuntimeError(
            f"{device} is a {gpu.name} (compute capability {gpu.major}.{gpu.minor}); the kernels "
            "need an NVIDIA GPU of 8.0 or later. switch_kernels.reference runs on any device."
        )
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Limits((gpu.major, gpu.minor), gpu.multi_processor_count, shared_memory)


def device_guard(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes the device current for the launches inside."""
    return _NO_GUARD if torch.cuda.current_device() == device.index else torch.cuda.device(device)


def stream(device: torch.device) -> int:
    """The handle of the device's current stream."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def compile_kernel(
    kernel: Any, args: Sequence[Any], constants: dict[str, Any], device: torch.device
) -> Compiled:
    """Compiles a Triton kernel for arguments like these.

    A GPU with less shared memory gets fewer pipeline stages, which leaves the order of every
    sum as it is.
    """
    for stages in range(constants.get("num_stages", 1), 0, -1):
        constants = {**constants, "num_stages": stages}
        if "STAGES" in constants:  # for a loop that must ask for its pipeline itself
            constants["STAGES"] = stages
        # Fused multiply-adds are asked for by name: Triton 3.10 stops making them by default.
        compiled = kernel.warmup(*args, grid=(1,), enable_fp_fusion=True, **constants)
        if compiled.metadata.shared <= limits(device).shared_memory:
            break
    trailing = [constants[name] for name in kernel.arg_names[len(args) :]]

    def make_step(programs: int, numbers: tuple[float, ...]) -> Step:
        launch, rest = compiled[programs, 1, 1], (*numbers, *trailing)
        return lambda tensors, stream: launch(*tensors, *rest, stream=stream)

    return make_step
