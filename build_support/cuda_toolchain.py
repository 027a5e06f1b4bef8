"""Finds nvcc and chooses the GPU architectures to compile for."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Machine code also runs on later minor versions: 8.0 covers 8.7, and 10.0 covers 10.3.
_DEFAULT_TARGETS = (80, 86, 89, 90, 100, 120)
_NAMED_TARGETS = {"Ampere": "8.0;8.6", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0;12.0"}

NVCC_WHEELS = [
    f"nvidia-{name}==13.0.*"
    for name in ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-runtime", "cuda-cccl")
]


def system_nvcc() -> Path | None:
    """The nvcc of the machine's own toolkit, whose version fits the machine's driver."""
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=f"{home}/bin" if home else None)
    if not found and not home:
        found = shutil.which("nvcc", path="/usr/local/cuda/bin")
    return Path(found) if found else None


def wheel_nvcc() -> Path:
    """The nvcc that `NVCC_WHEELS` install."""
    for entry in sys.path:
        if (nvcc := Path(entry, "nvidia", "cu13", "bin", "nvcc")).is_file():
            return nvcc
    raise RuntimeError(
        "Found no nvcc in CUDA_HOME, on PATH or in /usr/local/cuda. Set CUDA_HOME, or install "
        "without --no-build-isolation so that pip fetches one."
    )


def architectures(nvcc: Path) -> list[str]:
    """CMake's names for `TORCH_CUDA_ARCH_LIST`, or for the default targets that nvcc knows."""
    if requested := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip():
        return parse_arch_list(requested)
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    targets = [target for target in _DEFAULT_TARGETS if f"sm_{target}" in known]
    if not targets:
        raise RuntimeError(f"{nvcc} cannot compile for sm_80; CUDA 11.8 or later is needed.")
    return [*(f"{target}-real" for target in targets), f"{targets[-1]}-virtual"]


def parse_arch_list(text: str) -> list[str]:
    """Reads torch's notation, such as `8.0;9.0+PTX` or `Hopper`."""
    for name, versions in _NAMED_TARGETS.items():
        text = text.replace(name, versions)
    names = []
    for entry in text.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if not match:
            raise ValueError(
                f"TORCH_CUDA_ARCH_LIST has {entry!r}; accepted are entries like 8.0 or 9.0+PTX"
            )
        major, minor, ptx = match.groups()
        if int(major) >= 8:  # lists made for other packages often name older GPUs too
            names += [f"{major}{minor}-real", *([f"{major}{minor}-virtual"] if ptx else [])]
    if not names:
        raise ValueError(f"TORCH_CUDA_ARCH_LIST must name 8.0 or later, got {text!r}")
    return names
