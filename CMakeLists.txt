# Builds switch_kernels._C. setup.py passes the compiler, the targets and where pybind11 is.
cmake_minimum_required(VERSION 3.24)
project(switch_kernels LANGUAGES CXX CUDA)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

pybind11_add_module(_C NO_EXTRAS csrc/module.cpp csrc/rows.cu)
target_include_directories(_C PRIVATE csrc/device)
target_compile_options(_C PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=0 -lineinfo>)
# torch loads a CUDA runtime of its own, so this one's symbols stay private.
target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)

list(JOIN CMAKE_CUDA_ARCHITECTURES " " targets)
target_compile_definitions(_C PRIVATE
  SWITCH_KERNELS_TARGETS="${targets}"
  SWITCH_KERNELS_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}")
