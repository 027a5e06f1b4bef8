"""Benchmarks, the audit and the launch-table sweep. Run `python -m bench --help`."""
