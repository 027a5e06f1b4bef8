"""Benchmarks, the audit and the launch-table sweep. Run `python -m bench --help`."""

import time
from pathlib import Path

STARTED = time.monotonic()  # before the slow imports
ROOT = Path(__file__).parents[1]
PEERS = ROOT / "build" / "peers"  # where `make peers` installs them
