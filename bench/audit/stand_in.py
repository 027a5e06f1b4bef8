"""Sends CPU tensors down the kernels' code path, with stand-ins for the GPU's parts."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from switch_kernels.ops import op
from switch_kernels.runtime import backend
from switch_kernels.runtime.backend import Limits

EXTENSION_FUNCTIONS = ("gather", "combine", "combine_backward")

GPUS = {
    80: Limits((8, 0), multiprocessors=108, shared_memory=166912),  # A100
    89: Limits((8, 9), multiprocessors=128, shared_memory=101376),  # RTX 4090
    90: Limits((9, 0), multiprocessors=132, shared_memory=232448),  # H100
    100: Limits((10, 0), multiprocessors=148, shared_memory=232448),  # B200
}


@contextlib.contextmanager
def stand_in_gpu(
    limits: Limits, extension: Any, load_kernel: Callable[..., Any], **more: Any
) -> Iterator[None]:
    """Inside, the package takes the CPU for this GPU, and calls the given parts of `backend`."""
    from switch_kernels.runtime import binding  # Triton picks its mode on import

    with (
        mock.patch.multiple(
            backend,
            runs_kernels=lambda device: device.type == "cpu",
            extension=lambda: extension,
            limits=lambda device: limits,
            is_current=lambda device: True,
            bind_context=lambda device: None,
            stream=lambda device: 0,
            load_kernel=load_kernel,
            **more,
        ),
        mock.patch.object(binding, "loaded", {}),
        mock.patch.object(op, "plans", {}),
    ):
        yield
