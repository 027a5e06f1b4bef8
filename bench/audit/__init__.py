"""Counts, and what the compilers made. Needs no GPU."""
