"""Fails a process that shuts Python down beside gloo's threads, which aborts it only sometimes."""

import atexit
import contextlib
import os
from pathlib import Path


@atexit.register
def check():
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # the thread has just ended
            if "gloo" in name.read_text():
                print("Python shuts down while gloo's threads run", flush=True)
                os._exit(1)
