"""Runs the shipped Triton and CUDA C++ source on CPU tensors."""

import contextlib
import functools
from types import SimpleNamespace

from bench.stand_in import EXTENSION_FUNCTIONS, GPUS, stand_in_gpu


@contextlib.contextmanager
def emulated_gpu(arch=90, multiprocessors=4):
    """Inside, the public API runs the kernels on CPU tensors. Yields the launches' names.

    With few multiprocessors the kernels take fewer programs and more steps, which is quicker here.
    """
    from tests.emulator import host_extension, interpreter

    launches = []

    def logged(name, function):
        def call(*args):
            launches.append(name)
            function(*args)

        return call

    def compile_kernel(kernel, args, constants, device):
        def run(programs, sizes, tensors, stream):
            interpreter.run(kernel, programs, (*tensors, *sizes), constants)

        return lambda *launch: functools.partial(logged(kernel.fn.__name__, run), *launch)

    extension = SimpleNamespace(**vars(host_extension.load()))
    for name in EXTENSION_FUNCTIONS:
        setattr(extension, name, logged(name, getattr(extension, name)))
    limits = GPUS[arch]._replace(multiprocessors=multiprocessors)
    with stand_in_gpu(limits, extension, compile_kernel):
        yield launches
