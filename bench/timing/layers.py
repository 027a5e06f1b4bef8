"""Builds the checked layer steps: a router and its experts, forward and backward."""

import functools
from collections.abc import Iterator

import torch

from bench.cases import Case
from bench.data import draw_tokens, draw_weights, expert_loads
from bench.peers import BLOCKS, LAYERS, LayerContender
from bench.timing import verify
from bench.timing.workloads import Job, both_directions, prepared


class LayerData:
    """What all contenders share in a case. Without `checked` it serves only for compiling."""

    def __init__(self, case: Case, device: torch.device, checked: bool = True) -> None:
        self.case, self.device, self.checked = case, device, checked
        self.weights = draw_weights(case, device)
        self.x = draw_tokens(case, self.weights.router)
        self.loads = expert_loads(case, self.x, self.weights.router)

    @functools.cached_property
    def expected(self) -> verify.Expected:
        return verify.expected_layer(self.case, self.x, self.weights)

    @property
    def flops(self) -> int:
        """Of the experts' matmuls. Backward takes twice as many as forward."""
        return (6 if self.case.training else 2) * self.case.choices * self.case.expert_weights

    @property
    def weight_bytes(self) -> int:
        """The chosen experts are read in each direction, and every expert gets a gradient."""
        chosen = int(self.loads.count_nonzero())
        experts = 2 * chosen + self.case.experts if self.case.training else chosen
        return experts * self.case.expert_weights * self.weights.w_in.element_size()


def _jobs(work: str, kind: type[LayerContender], name: str, data: LayerData) -> Iterator[Job]:
    contender = kind(data.case, data.weights, int(data.loads.max()))
    layer = prepared(contender.__call__, name, data.case, data.device)
    if data.checked:
        verify.layer_step(contender, layer, data.x, data.expected)
    call = both_directions(lambda: layer(data.x), (data.x, *contender.parameters))
    yield Job(work, [call], data.weight_bytes, data.flops)


def layer_jobs(name: str, data: LayerData) -> Iterator[Job]:
    return _jobs("layer step", LAYERS[name], name, data)


def block_jobs(name: str, data: LayerData) -> Iterator[Job]:
    return _jobs("transformers block", BLOCKS[name], name, data)
