"""The kernels under real compilers and sanitizers."""

import re
import sys

import pytest

from tests.support.emulator import host_extension
from tests.support.processes import ROOT, run


@pytest.mark.parametrize(
    "arch", [90, *(pytest.param(a, marks=pytest.mark.slow) for a in (80, 89, 100))]
)
def test_every_triton_variant_compiles_within_shared_memory(arch):
    sources = (ROOT / "switch_kernels" / "ops").rglob("*.py")
    kernels = {
        name
        for path in sources
        for name in re.findall(r"@triton.jit\ndef (\w+_kernel)", path.read_text())
    }
    assert set(run(sys.executable, "-m", "tests.support.compile_all", str(arch)).split()) >= kernels


def test_the_cuda_kernels_under_asan_and_ubsan():
    host_extension.build(sanitize=True)
    libraries = [
        run("g++", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so")
    ]
    env = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TRITON_INTERPRET": "1",
    }
    printed = run(
        sys.executable, "-m", "tests.support.small_steps", **env, **{host_extension.SANITIZE: "1"}
    )
    assert "All steps are right." in printed
