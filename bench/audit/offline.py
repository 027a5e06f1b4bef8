"""Compiles the Triton kernels for a GPU that is not there, and records launches in their place."""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from bench.audit.stand_in import EXTENSION_FUNCTIONS, GPUS, stand_in_gpu
from switch_kernels.runtime import backend


class Launch(NamedTuple):
    """A launch that would have happened. The last three fields are for Triton kernels."""

    name: str
    args: tuple[Any, ...]
    programs: int = 0
    cubin: bytes = b""
    metadata: Any = None


class _Driver:
    """As much of Triton's driver as compiling and launching call. The device is the arch."""

    def __init__(self, arch: int, record: Callable[[Launch], None]) -> None:
        self.arch, self.record = arch, record
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": GPUS[device].shared_memory},
            # The cubin stands in for the function's handle.
            load_binary=lambda name, cubin, shared, device: (name, cubin, 0, 0, 1024),
        )

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self) -> int:
        return self.arch

    def get_current_stream(self, device: int) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        def launch(x: int, y: int, z: int, stream: int, cubin: bytes, *rest: Any) -> None:
            active = triton.runtime.driver.active
            active.record(Launch(metadata.name, rest[4:], x * y * z, cubin, metadata))

        return launch


@contextlib.contextmanager
def offline_gpu(arch: int, record: Callable[[Launch], None]) -> Iterator[None]:
    """Inside, the ops compile for `sm_{arch}` and pass their launches to `record`. None runs."""
    if triton.knobs.runtime.interpret:
        raise RuntimeError("compiling needs a process without TRITON_INTERPRET=1")

    CompiledKernel.__del__ = lambda self: None  # would ask the real driver to unload, at exit

    def recorder(name: str) -> Callable[..., None]:
        return lambda *args: record(Launch(name, args))

    extension = SimpleNamespace(**{n: recorder(n) for n in EXTENSION_FUNCTIONS})
    with (
        mock.patch.object(triton.runtime.driver, "_active", _Driver(arch, record)),
        stand_in_gpu(GPUS[arch], extension, backend.load_kernel),
    ):
        yield
