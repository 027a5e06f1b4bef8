"""Runs the peers' Triton autotuners in less time than Triton takes.

Triton compiles the configs one after another, and then times each for 125 ms. Here several
processes compile a share each beforehand, and a config is timed for a few milliseconds.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

_MILLISECONDS, _MOST_SAMPLES = 2.0, 5

try_all_configs = False
_all_configs: dict[Any, list[Any]] = {}
_share: slice | None = None


@functools.cache
def ballast() -> torch.Tensor:
    """Reading it evicts L2, and keeps the GPU busy while the host prepares a launch."""
    return torch.zeros(2**26, device="cuda")


def _measure(call: Callable[[], Any], quantiles: Any) -> list[float]:
    """The least of a few times, in milliseconds, for each of Triton's three quantiles."""
    call()
    if _share is not None:
        return [0.0] * 3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    times: list[float] = []
    while sum(times) < _MILLISECONDS and len(times) < _MOST_SAMPLES:
        ballast().sum()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return [min(times)] * 3


def _restart(tuner: Any) -> None:
    configs = _all_configs[tuner]
    tuner.configs = configs[_share or slice(None)] or configs[:1]
    tuner.do_bench, tuner.cache_results = _measure, False
    tuner.cache.clear()


def adopt(module: ModuleType, is_likely: Callable[[Any], bool] = bool) -> None:
    """Takes over the autotuners of a peer's module. They try the configs that may well win."""
    from triton.runtime import Autotuner

    for tuner in vars(module).values():
        if isinstance(tuner, Autotuner) and tuner not in _all_configs:
            _all_configs[tuner] = [c for c in tuner.configs if try_all_configs or is_likely(c)]
            _restart(tuner)


def restart(share: slice | None = None) -> None:
    """Forgets the winners, whose keys omit the number of tokens. A `share` is only compiled."""
    global _share
    _share = share
    for tuner in _all_configs:
        _restart(tuner)
