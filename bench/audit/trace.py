"""Counts the launches, traffic and memory of a routing step, from the calls that really happen."""

from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from bench.audit.offline import Launch, offline_gpu
from bench.cases import PRECISIONS, Case
from bench.peers.own import Kernels
from switch_kernels.kernels.launch import Launcher

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


@dataclass
class Trace:
    """A pass is one read or write of a 16-bit `[T, d]` tensor, and only such tensors count."""

    case: Case
    launches: list[Launch] = field(default_factory=list)
    moves_activations: list[bool] = field(default_factory=list)
    passes: float = 0.0
    other_bytes: int = 0
    allocated_bytes: int = 0
    unwritten: set[int] = field(default_factory=set)

    def touch(self, tensors: list[Tensor]) -> None:
        """A launch writes the new tensors whole, and reads at most T rows of the others."""
        case, before = self.case, self.passes
        shapes = {(case.tokens,), (case.buffer_rows,), (case.experts, case.capacity)}
        for tensor in tensors:
            if tensor.shape[-1:] == (case.width,) and tensor.shape[:-1] in shapes:
                rows = tensor.numel() // case.width
                if tensor.data_ptr() not in self.unwritten:
                    rows = min(rows, case.tokens)
                self.passes += rows / case.tokens * tensor.element_size() / 2
            else:
                self.other_bytes += tensor.nbytes
            self.unwritten.discard(tensor.data_ptr())
        self.moves_activations.append(self.passes > before)


class _Aten(TorchDispatchMode):
    """Sees ATen's calls, also those inside the package's ops."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "switch_kernels":
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
        out = func(*args, **(kwargs or {}))
        if func.is_view:
            return out
        inputs, outputs = (
            [t for t in pytree.tree_leaves(v) if isinstance(t, Tensor)] for v in (args, out)
        )
        if not func._schema.is_mutable:
            self.trace.allocated_bytes += sum(tensor.nbytes for tensor in outputs)
            self.trace.unwritten.update(tensor.data_ptr() for tensor in outputs)
        if func._opname not in _ALLOCATIONS:
            self.trace.launches.append(Launch(str(func), ()))
            self.trace.touch(inputs + outputs)
        return out


def trace_step(case: Case, contender: type[Kernels] = Kernels, arch: int = 90) -> Trace:
    """Compiles a routing step and runs none of it, so its tensors take no real memory."""
    trace, device = Trace(case), torch.device("cpu")
    x_dtype, weight_dtype, dtype = PRECISIONS[case.precision]
    x = torch.empty(case.tokens, case.width, dtype=x_dtype, requires_grad=True)
    weight = torch.empty(case.experts, case.width, dtype=weight_dtype, requires_grad=True)
    shape = (case.experts, case.capacity) if case.training else (case.tokens,)
    expert_out = torch.empty(*shape, case.width, dtype=dtype, requires_grad=True)
    grads = (torch.empty_like(expert_out), torch.empty_like(x, dtype=dtype), torch.ones(()))
    ours, run = contender(case, device), Launcher._run

    def run_and_count(self: Launcher, step: Any, tensors: Any) -> None:
        run(self, step, tensors)
        trace.touch([tensor for tensor in tensors if tensor is not None])

    with (
        offline_gpu(arch, trace.launches.append),
        mock.patch.object(Launcher, "_run", run_and_count),
        _Aten(trace),
    ):
        with case.autocast(device):
            outputs = ours.routing_step(x, weight, expert_out)
        if case.training:
            torch.autograd.grad(outputs, (x, weight, expert_out), grads)
    return trace
