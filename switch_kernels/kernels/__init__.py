"""The Triton kernels and the calls into the extension: one function for each op."""

from switch_kernels.kernels.copies import combine, combine_backward, gather
from switch_kernels.kernels.grouped import grouped_matmul, grouped_outer
from switch_kernels.kernels.replay import run
from switch_kernels.kernels.router import route
from switch_kernels.kernels.router_backward import logits_backward, route_backward

__all__ = [
    "combine",
    "combine_backward",
    "gather",
    "grouped_matmul",
    "grouped_outer",
    "logits_backward",
    "route",
    "route_backward",
    "run",
]
