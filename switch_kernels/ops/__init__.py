"""The ops. Each folder holds one family: its registration, plans, kernels and reference."""
