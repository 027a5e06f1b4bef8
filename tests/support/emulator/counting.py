"""Runs the kernels in the emulator, and counts the bytes of every load and store."""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from bench.audit.stand_in import EXTENSION_FUNCTIONS, GPUS, stand_in_gpu
from tests.support.emulator import host_extension, interpreter


def _spans(args):
    """The distinct tensors among the arguments, and for each its first and last address."""
    tensors = {a.data_ptr(): a for a in args if isinstance(a, torch.Tensor) and a.numel()}
    return list(tensors.values()), interpreter.Accesses(tensors.values()).spans


def _count_triton(kernel, programs, args):
    with _disable_current_modes():  # the interpreter calls ATen itself
        interpreter.run(kernel, programs, args)
    seen, (tensors, spans) = interpreter.Accesses.last, _spans(args)
    accesses = [addresses for addresses, *_ in seen.loads + seen.stores]
    return [
        (tensor, tensor.itemsize * sum(a.size for a in accesses if first <= int(a[0]) <= last))
        for tensor, (first, last) in zip(tensors, spans, strict=True)
    ]


def _count_cuda(name, args):
    module, (tensors, spans) = host_extension.load(counting=True), _spans(args)
    watched = np.array([(first, last + 1, 0) for first, last in spans], np.uint64)
    watch = ctypes.CDLL(module.__file__).watch
    watch(ctypes.c_void_p(watched.ctypes.data), len(watched))
    try:
        getattr(module, name)(*[a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args])
    finally:
        watch(None, 0)
    return list(zip(tensors, watched[:, 2].tolist(), strict=True))


@contextlib.contextmanager
def counting_gpu(record, skipped=()):
    """Calls `record(name, [(tensor, bytes), ...])` for each launch, but for the `skipped` ones."""

    def load_kernel(kernel, variant, device):
        def launch(programs, stream, *args):
            if (name := kernel.fn.__name__) not in skipped:
                record(name, _count_triton(kernel, programs, args))

        return launch

    def call(name, *args):
        record(name, _count_cuda(name, args))

    extension = SimpleNamespace(**{n: functools.partial(call, n) for n in EXTENSION_FUNCTIONS})
    with stand_in_gpu(GPUS[90], extension, load_kernel, address=lambda tensor: tensor):
        yield
