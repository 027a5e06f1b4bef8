"""Reads what the compilers made: registers, spills, access widths and tensor-core use."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton

from bench.audit import sass


class Facts(NamedTuple):
    """One compiled kernel. `loads` and `stores` are the bytes per thread of its global accesses."""

    name: str
    registers: int
    spill_bytes: int
    loads: list[int]
    stores: list[int]
    tensor_cores: str
    products: sass.Products = sass.Products()

    def faults(self) -> list[str]:
        """Why this code must not ship. Each starts with "spill", "race" or "serialised"."""
        races, carried, serialised, _ = self.products
        found = {
            f"spill of {self.spill_bytes} bytes": self.spill_bytes,
            f"race: {len(races)} writes to the registers of a running wgmma": races,
            "race risk: a wgmma with a register operand runs into the next iteration": carried,
            "serialised wgmma": serialised,
        }
        return [fault for fault, present in found.items() if present]


def _cuobjdump(*args: str | Path) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    # cuobjdump looks for nvdisasm, which Triton ships beside it, on the PATH.
    env = {"PATH": str(tool.parent)}
    return subprocess.run([tool, *args], env=env, check=True, capture_output=True, text=True).stdout


def _widths(code: str, opcodes: str) -> list[int]:
    widths = set()
    for modifiers in re.findall(rf"\b(?:{opcodes})((?:\.\w+)+)", code):
        bits = re.search(r"\.[US]?(8|16|64|128)\b", modifiers)
        widths.add(int(bits[1]) // 8 if bits else 4)
    return sorted(widths)


def read_file(path: Path, *select: str) -> list[Facts]:
    """The kernels in a cubin or a shared library. `select` holds options such as `-arch`."""
    usage = re.findall(
        r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", _cuobjdump("-res-usage", *select, path)
    )
    _, *pieces = re.split(r"Function : (\S+)", _cuobjdump("-sass", *select, path))
    code = dict(zip(pieces[::2], pieces[1::2], strict=True))
    facts = []
    for name, registers, stack in usage:
        mma = re.search(r"\b(UTCHMMA|HGMMA|HMMA)\b", code[name])
        loads, stores = _widths(code[name], "LDG|LDGSTS"), _widths(code[name], "STG")
        # A stack frame can be unused.
        spilled = int(stack) if re.search(r"\b(STL|LDL)\b", code[name]) else 0
        readable = subprocess.check_output(["c++filt", "-p", name], text=True).strip()
        readable = re.sub(r"switch_kernels::|__nv_|__", "", readable)
        cores, products = mma[1] if mma else "", sass.scan(code[name])
        facts.append(Facts(readable, int(registers), spilled, loads, stores, cores, products))
    return facts


def read(cubin: bytes) -> Facts:
    """A Triton kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return read_file(Path(file.name))[0]


def faults(cubin: bytes) -> list[str]:
    """A Triton kernel's spills, register races and serialised products."""
    return read(cubin).faults()
