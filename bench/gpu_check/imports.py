"""Imports the large packages while the build runs, which fills the disk's and Python's caches."""

import contextlib
import subprocess
import sys
import time

from bench import PEERS

_SECONDS = 15
_MODULES = (
    "torch._inductor.compile_fx",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "megatron.core.transformer.moe.moe_utils",
)

if __name__ == "__main__":
    commands = [
        ["-c", f"import sys; sys.path.append({str(PEERS)!r}); import {m}"] for m in _MODULES
    ]
    commands.append(["-m", "compileall", "-q", "-j", "8", str(PEERS)])
    quiet, end = subprocess.DEVNULL, time.monotonic() + _SECONDS
    started = [subprocess.Popen([sys.executable, *c], stdout=quiet, stderr=quiet) for c in commands]
    for process in started:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(end - time.monotonic())
        process.kill()
