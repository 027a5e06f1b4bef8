"""Runs the shipped Triton and CUDA C++ source on CPU tensors."""

import contextlib

from bench.stand_in import stand_in_gpu


@contextlib.contextmanager
def emulated_gpu(arch=90):
    """Inside, the public API runs the kernels on CPU tensors. Yields the launches' names."""
    from tests.emulator import host_extension, interpreter

    launches = []

    class Extension:
        def __getattr__(self, name):
            if callable(found := getattr(host_extension.load(), name)):
                launches.append(name)
            return found

    def compile_kernel(kernel, args, constants, device):
        def run(programs, stream, args):
            launches.append(kernel.fn.__name__)
            interpreter.run(kernel, programs, args, constants)

        return run

    with stand_in_gpu(arch, Extension(), compile_kernel):
        yield launches
