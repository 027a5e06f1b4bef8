"""Benchmarks, the audit and the launch-table sweep. Run `python -m bench --help`."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
PEERS = ROOT / "build" / "peers"  # where `make peers` installs them
