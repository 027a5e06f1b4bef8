"""Builds the checked calls that get timed: the routing step, and each op alone."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.cases import PRECISIONS, Case
from bench.data import draw_tokens, draw_weight, expert_loads
from bench.peers import COMPILED, ROUTERS, Contender
from bench.timing import verify

Call = Callable[[], Any]


class Job(NamedTuple):
    """The same work on several sets of data. One of them needs `bytes` and `flops` at least."""

    work: str
    calls: list[Call]
    bytes: int
    flops: int = 0


def prepared(function: Callable[..., Any], name: str, case: Case, device: torch.device) -> Any:
    """The function under the case's autocast, and compiled if the contender's name says so."""
    if name.endswith(COMPILED):
        function = torch.compile(function, dynamic=False)
    return case.autocast(device)(function) if case.precision == "autocast" else function


def both_directions(forward: Call, inputs: Sequence[Tensor]) -> Call:
    """`forward` and then, if its outputs have gradients, backward from random ones."""
    outputs = forward()
    if not outputs[0].requires_grad:
        return forward
    grads = [torch.randn_like(output) for output in outputs]
    return lambda: torch.autograd.grad(forward(), inputs, grads, allow_unused=True)


def _backward_alone(forward: Call, inputs: Sequence[Tensor]) -> Call:
    outputs = forward()
    grads = [torch.randn_like(output) for output in outputs]
    return lambda: torch.autograd.grad(outputs, inputs, grads, retain_graph=True)


def least_bytes(case: Case, kept: int) -> dict[str, int]:
    """Each op's least traffic in tensors of width d, when `kept` tokens have a slot."""
    x_size, _, size = (dtype.itemsize * case.width for dtype in PRECISIONS[case.precision])
    x, y, buffer = case.tokens * x_size, case.tokens * size, case.buffer_rows * size
    ops = {
        "route": x,
        "route backward": 2 * x,
        "dispatch": kept * x_size + buffer,
        "dispatch backward": kept * size + x,
        "combine": kept * size + y,
        "combine backward": 2 * kept * size + buffer,
    }
    forward = ops["route"] + ops["dispatch"] + ops["combine"]
    whole = sum(ops.values()) - x  # x's gradient is written once
    return {**ops, "routing step": whole if case.training else forward}


class RoutingData:
    """Enough sets of inputs that a sample's calls do not meet each other's data in L2."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.weight = case, device, draw_weight(case, device)
        sets = min(16, max(2, 2**26 // (case.tokens * case.width))) if device.type == "cuda" else 1
        self.xs = [draw_tokens(case, self.weight) for _ in range(sets)]
        loads = expert_loads(case, self.xs[0], self.weight)
        self.bytes = least_bytes(case, int(loads.clamp(max=case.capacity).sum()))

    def expert_outputs(self, contender: Contender) -> list[Tensor]:
        """For each set, a random buffer of the contender's shape."""
        buffer, _ = contender.route_and_dispatch(self.xs[0], self.weight)
        return [torch.randn_like(buffer, requires_grad=self.case.training) for _ in self.xs]


def routing_jobs(name: str, data: RoutingData) -> Iterator[Job]:
    """Route, dispatch, combine and the aux loss."""
    case, contender = data.case, ROUTERS[name](data.case, data.device)
    step = prepared(contender.routing_step, name, case, data.device)
    outs = data.expert_outputs(contender)
    inputs = [(x, data.weight, out) for x, out in zip(data.xs, outs, strict=True)]
    verify.routing_step(case, step, *inputs[0])
    calls = [both_directions(functools.partial(step, *args), args) for args in inputs]
    yield Job("routing step", calls, data.bytes["routing step"])


def op_jobs(name: str, data: RoutingData) -> Iterator[Job]:
    """Route, dispatch and combine, each alone in each direction."""
    case, contender = data.case, ROUTERS[name](data.case, data.device)
    outs = data.expert_outputs(contender)
    route, dispatch, combine = (
        prepared(getattr(contender, op), name, case, data.device)
        for op in ("route", "dispatch", "combine")
    )

    def step(x: Tensor, weight: Tensor, expert_out: Tensor) -> tuple[Tensor, ...]:
        gate, aux_loss, plan = route(x, weight)
        return dispatch(x, plan), combine(expert_out, gate, plan), aux_loss

    def ops_on(x: Tensor, out: Tensor) -> dict[str, tuple[Call, Sequence[Tensor]]]:
        gate, _, plan = route(x, data.weight)
        dispatch(x, plan)  # where Megatron completes its plan
        return {
            "route": (lambda: route(x, data.weight)[:2], (x, data.weight)),
            "dispatch": (lambda: (dispatch(x, plan),), (x,)),
            "combine": (lambda: (combine(out, gate, plan),), (out, gate)),
        }

    verify.routing_step(case, step, data.xs[0], data.weight, outs[0])
    sets = list(map(ops_on, data.xs, outs))
    for op in sets[0]:
        yield Job(op, [ops[op][0] for ops in sets], data.bytes[op])
        if case.training:
            work = f"{op} backward"
            yield Job(work, [_backward_alone(*ops[op]) for ops in sets], data.bytes[work])
