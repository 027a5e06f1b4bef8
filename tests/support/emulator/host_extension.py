"""Builds the shipped CUDA C++ source for the host."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sysconfig
from pathlib import Path

import pybind11
from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
SANITIZE = "SWITCH_KERNELS_TEST_SANITIZE"


def cuda_include():
    """The CUDA headers, from the toolkit or from the wheels that the `test` extra installs."""
    wheels = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
    for home in (Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")), wheels):
        if (home / "include" / "crt" / "host_defines.h").exists():
            return home / "include"
    raise RuntimeError("the emulator needs the CUDA headers: pip install '.[test]'")


def build(sanitize, counting=False):
    """The path of the built module. It is kept for as long as the source stays the same."""
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
    flags += ['-DSWITCH_KERNELS_TARGETS="host"', '-DSWITCH_KERNELS_CUDA_VERSION="none"']
    if sanitize:
        flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    sources = [ROOT / "csrc" / "module.cpp", ROOT / "csrc" / "rows.cu"]
    if counting:
        settings = ("instrumentation-with-call-threshold", "stack", "globals")
        flags += ["-fsanitize=kernel-address", *(f"--param=asan-{name}=0" for name in settings)]
        sources.append(HERE / "counters.cpp")
    includes = (HERE, cuda_include(), pybind11.get_include(), sysconfig.get_path("include"))
    flags += [f"-isystem{path}" for path in includes]
    inputs = [*sorted((ROOT / "csrc").glob("*.*")), HERE / "launch.cuh", *sources]
    digest = hashlib.sha256(b"".join([repr(flags).encode(), *map(Path.read_bytes, inputs)]))
    module = ROOT / "build" / "emulator" / f"{digest.hexdigest()[:16]}.so"
    module.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(module.with_suffix(".lock")):
        if not module.exists():
            partial = module.with_suffix(".partial")
            subprocess.run(["g++", *flags, "-x", "c++", *sources, "-o", partial], check=True)
            partial.rename(module)
    return module


@functools.cache
def load(counting=False):
    name = "counting._C" if counting else "_C"  # pybind11 keeps one module for each name
    spec = importlib.util.spec_from_file_location(name, build(SANITIZE in os.environ, counting))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
