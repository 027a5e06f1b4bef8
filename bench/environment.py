"""Describes the machine and the versions that a figure comes from."""

import platform
import sys
from importlib import metadata

import torch

from bench import PEERS

_PACKAGES = ("torch", "triton", "transformers", "megatron-core", "deepspeed", "liger-kernel")


def environment(device: torch.device) -> dict[str, str]:
    """What a figure was measured on, and how."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU ({platform.machine()})"
    found = {"device": name, "Python": platform.python_version()}
    for package in _PACKAGES:
        for copy in metadata.distributions(name=package, path=[*sys.path, str(PEERS)]):
            found.setdefault(package, copy.version)
    return {**found, "command": " ".join(["python -m bench", *sys.argv[1:]])}
