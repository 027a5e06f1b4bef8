"""Reads what the compilers made: registers, spills, access widths and tensor-core use."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import triton


class Facts(NamedTuple):
    """One compiled kernel. The widths are the most bytes that one thread moves in one access."""

    name: str
    registers: int
    spill_bytes: int
    load_width: int
    store_width: int
    tensor_cores: str


def _cuobjdump(*args: str | Path) -> str:
    tool = Path(triton.knobs.nvidia.cuobjdump.path)
    # cuobjdump looks for nvdisasm, which Triton ships beside it, on the PATH.
    env = {"PATH": str(tool.parent)}
    return subprocess.run([tool, *args], env=env, check=True, capture_output=True, text=True).stdout


def _widest(sass: str, opcodes: str) -> int:
    widths = [0]
    for modifiers in re.findall(rf"\b(?:{opcodes})((?:\.\w+)+)", sass):
        bits = re.search(r"\.[US]?(8|16|64|128)\b", modifiers)
        widths.append(int(bits[1]) // 8 if bits else 4)
    return max(widths)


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
        loads, stores = _widest(code[name], "LDG|LDGSTS"), _widest(code[name], "STG")
        facts.append(Facts(name, int(registers), int(stack), loads, stores, mma[1] if mma else ""))
    return facts


def read(cubin: bytes) -> Facts:
    """A Triton kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return read_file(Path(file.name))[0]
