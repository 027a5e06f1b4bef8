"""Checked workloads and their timings."""
