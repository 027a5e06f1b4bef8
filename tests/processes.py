"""Runs commands in processes of their own."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, cwd=ROOT, **env):
    """The standard output of a command that must succeed. Triton compiles there by default."""
    env = {**os.environ, "TRITON_INTERPRET": "0", **env}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
