"""Finds the peers that `make peers` installs."""

import importlib
import importlib.util
import sys
from types import ModuleType

import torch

from bench import PEERS
from bench.peers import autotuning


def load(name: str) -> ModuleType:
    """A module of an importable peer. A copy in the environment wins."""
    if str(PEERS) not in sys.path:
        sys.path.append(str(PEERS))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; run `make peers`") from error


def need_triton(device: torch.device) -> None:
    import triton

    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ImportError("its Triton kernels need a GPU")


def load_triton_file(name: str, device: torch.device) -> ModuleType:
    """One file of Triton kernels, from a peer whose package cannot load without its binary."""
    need_triton(device)
    path = PEERS / "unimportable" / f"{name.replace('.', '/')}.py"
    if not path.exists():
        raise ImportError(f"found no {name}; run `make peers`")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    autotuning.adopt(module)
    return module
