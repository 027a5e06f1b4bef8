"""Times the host's share of a routing step, on tiny CPU tensors with the launches stubbed out."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.audit.offline import offline_gpu
from bench.cases import Case
from bench.data import draw_tokens, draw_weight
from bench.environment import environment
from bench.peers.own import Kernels
from bench.results import OURS, write_json
from bench.tables import table
from bench.timing.timer import Timer
from bench.timing.workloads import Call, RoutingData, both_directions, routing_jobs

_CASE = Case("tiny", 64, 16, 8, 1.25)
_CPU = torch.device("cpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=float, default=2.0, help="of samples for each figure")
    parser.add_argument("--out", type=Path, default=Path("results/host.json"))


class _Idle(torch.autograd.Function):
    """Returns its inputs' values, and its outputs' gradients."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads


def _steps() -> tuple[Call, Call]:
    """The package's step, and one of two Functions that do nothing."""
    ours, weight = Kernels(_CASE, _CPU), draw_weight(_CASE, _CPU)
    x = draw_tokens(_CASE, weight)
    out = x.new_empty(_CASE.experts, _CASE.capacity, _CASE.width).requires_grad_()
    forward = functools.partial(ours.routing_step, x, weight, out)

    def idle() -> tuple[Tensor, ...]:
        return *_Idle.apply(x, weight), *_Idle.apply(out)

    return both_directions(forward, (x, weight, out)), both_directions(idle, (x, weight, out))


def main(args: argparse.Namespace) -> int:
    torch.set_num_threads(1)
    timer = Timer(_CPU, args.seconds)
    with offline_gpu(90, lambda launch: None):
        ours, idle = _steps()
        times = {
            OURS: timer.time([ours], "eager"),
            "two empty Functions": timer.time([idle], "eager"),
        }
    for name in ("reference", "megatron", "deepspeed"):
        try:
            times[name] = timer.time(
                next(routing_jobs(name, RoutingData(_CASE, _CPU))).calls, "eager"
            )
        except ImportError as error:
            print(f"Not timed: {name}: {error}")
    rows = [(name, round(median), round(spread)) for name, (median, spread, _) in times.items()]
    print(table(("forward and backward", "CPU µs", "IQR"), rows))
    figures = {name: timing._asdict() for name, timing in times.items()}
    write_json(args.out, {"environment": environment(_CPU), "microseconds": figures})
    return 0
