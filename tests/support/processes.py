"""Runs commands in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TORCHRUN = (
    *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"),
    *("--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"),
)
CHECK_GLOO_EXIT = {
    "PYTHONPATH": f"{ROOT}/tests/support/gloo_exit:{os.getenv('PYTHONPATH', '')}".rstrip(":")
}


def run(*command, cwd=ROOT, timeout=900, **env):
    """All output of a command that must succeed. Triton compiles there by default."""
    env = {**os.environ, "TRITON_INTERPRET": "0", "GLOO_SOCKET_IFNAME": "lo", **env}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=cwd, env=env, timeout=timeout, **pipes)
    assert done.returncode == 0, done.stdout[-8000:]
    return done.stdout
