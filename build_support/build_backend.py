"""setuptools' build backend, which also asks for nvcc where the machine has no CUDA toolkit."""

import sys
from typing import Any

from cuda_toolchain import NVCC_WHEELS, system_nvcc
from setuptools.build_meta import *  # noqa: F403


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    """What building the extension needs on this machine."""
    if sys.platform != "linux":
        return []
    return ["cmake>=3.24", "ninja", "pybind11>=2.13", *([] if system_nvcc() else NVCC_WHEELS)]


get_requires_for_build_editable = get_requires_for_build_wheel
