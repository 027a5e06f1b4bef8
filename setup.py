"""Builds the CUDA extension with CMake and ninja. The metadata is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
sys.path.insert(0, str(ROOT / "build_support"))

import cuda_toolchain  # noqa: E402


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        settings: dict[str, object] = {}
        nvcc = cuda_toolchain.system_nvcc()
        if nvcc is None:
            nvcc = cuda_toolchain.wheel_nvcc()
            settings["CMAKE_CUDA_FLAGS"] = f"-L{nvcc.parents[1] / 'lib'}"  # nvcc expects lib64
        settings |= {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CUDA_COMPILER": nvcc,
            "CMAKE_CUDA_ARCHITECTURES": ";".join(cuda_toolchain.architectures(nvcc)),
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # --fresh: a cache from an earlier build names tools in a build environment that is gone.
        configure = ["cmake", "--fresh", "-GNinja", "-S", str(ROOT), "-B", self.build_temp]
        subprocess.run([*configure, *defines], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("switch_kernels._C", sources=[])] if sys.platform == "linux" else [],
    cmdclass={"build_ext": CMakeBuild},
)
