"""Fused GPU kernels for mixture-of-experts layers."""

import importlib
from types import ModuleType

from switch_kernels import reference
from switch_kernels.functional import (
    combine,
    dispatch,
    expert_ffn,
    grouped_linear,
    implementation,
    route,
    route_and_dispatch,
    route_choices,
    route_logits,
)
from switch_kernels.nn.collect import collect
from switch_kernels.nn.layer import SwitchLayer, SwitchOutput
from switch_kernels.nn.mlp import SwitchMLP
from switch_kernels.options import expert_capacity
from switch_kernels.report import RoutingReport, routing_report
from switch_kernels.routing import Routing

__version__ = "0.1.0"

__all__ = [
    "Routing",
    "RoutingReport",
    "SwitchLayer",
    "SwitchMLP",
    "SwitchOutput",
    "collect",
    "combine",
    "dispatch",
    "expert_capacity",
    "expert_ffn",
    "grouped_linear",
    "implementation",
    "reference",
    "route",
    "route_and_dispatch",
    "route_choices",
    "route_logits",
    "routing_report",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the integrations on first use: they are slow to load, and `hf` is optional."""
    if name in ("distributed", "hf"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
