"""Runs the shipped Triton and CUDA C++ source on CPU tensors."""

import contextlib
import functools
from types import SimpleNamespace

from bench.audit.stand_in import EXTENSION_FUNCTIONS, GPUS, stand_in_gpu


def _specialization(args):
    """What Triton would have built into a compiled kernel, and the interpreter ignores."""
    tensors = [(at, arg) for at, arg in enumerate(args) if hasattr(arg, "data_ptr")]
    return [(at, tensor.dtype, tensor.data_ptr() % 16 == 0) for at, tensor in tensors]


@contextlib.contextmanager
def emulated_gpu(arch=90, multiprocessors=4):
    """Inside, the public API runs the kernels on CPU tensors. Yields the launches' names.

    With few multiprocessors the kernels take fewer programs and more steps, which is quicker here.
    """
    from tests.support.emulator import host_extension, interpreter

    launches = []

    def logged(name, function):
        def call(*args):
            launches.append(name)
            function(*args)

        return call

    def compile_kernel(kernel, args, constants, device):
        compiled_for = _specialization(args)

        def run(programs, sizes, tensors, stream):
            assert _specialization(tensors) == compiled_for, "compiled for other tensors"
            interpreter.run(kernel, programs, (*tensors, *sizes), constants)

        return lambda *launch: functools.partial(logged(kernel.fn.__name__, run), *launch)

    extension = SimpleNamespace(**vars(host_extension.load()))
    for name in EXTENSION_FUNCTIONS:
        setattr(extension, name, logged(name, getattr(extension, name)))
    limits = GPUS[arch]._replace(multiprocessors=multiprocessors)
    with stand_in_gpu(limits, extension, compile_kernel):
        yield launches
