"""The ops in `torch.ops.switch_kernels`, called with the arguments that they really get."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import switch_kernels as sk
from tests.support.emulator import emulated_gpu
from tests.support.ffn import ffn_inputs, layer_and_input, packed
from tests.support.steps import FP32, VALUES, router_inputs

CPU = torch.device("cpu")
OPS = sorted(torch.ops.switch_kernels)
# Nothing else has to agree with these lengths, or an index outside them names no row.
FREE_LENGTHS = {
    ("dispatch", "token"),
    ("dispatch_backward", "grad_buffer"),
    ("dispatch_backward", "slot"),
    ("grouped_linear", "rows"),
    ("route_backward", "grad_buffer"),
}
FREE_WIDTHS = {
    ("combine", "token"),
    ("dispatch", "x"),
    ("dispatch", "token"),
    ("dispatch", "slot"),
    ("dispatch_backward", "grad_buffer"),
    ("dispatch_backward", "slot"),
}


class Calls(TorchDispatchMode):
    """Keeps each op's latest arguments, by name."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "switch_kernels":
            names = [argument.name for argument in func._schema.arguments]
            self.arguments[func.overloadpacket.__name__] = dict(zip(names, args, strict=True))
        return func(*args, **kwargs or {})


def every_step(device):
    """With every optional tensor. No choice is dropped, since unused rows may hold anything."""
    x, weight = router_inputs((2, 5, 8), 3, device)
    bias, mask = torch.randn(3).to(x).requires_grad_(), torch.ones_like(x[..., 0]).bool()
    options = {"mask": mask, "top_k": 2, "capacity": 10, "choice_bias": bias.detach() / 10}
    buffer, routed = sk.route_and_dispatch(x, weight, bias, jitter=0.1, **options)
    from_logits = sk.route_logits(x @ weight.T, **options)
    choices = (routed.expert.view(2, 5, 2), routed.gate.view(2, 5, 2))
    given = packed(*choices, 3, mask=mask)
    inputs = ffn_inputs((2, 5, 8), 12, 3, device, FP32, bias=True)
    rows = sk.dispatch(x, given)
    options = {"router_bias": True, "expert_bias": True, "balance_bias": True, "jitter": 0.1}
    layer, _ = layer_and_input((2, 5, 8), 12, 3, device, top_k=2, capacity=10, **options)
    output, loss, own = layer(x, mask, x.sin())
    return [
        sk.combine(buffer, routed, x),
        sk.grouped_linear(rows, inputs["w_in"], given.offsets, inputs["b_in"]),
        sk.expert_ffn(routing=given, residual=x, dropout=0.1, **inputs),
        *(output, loss),
        *(getattr(routing, name) for routing in (routed, from_logits, own) for name in VALUES),
    ]


@functools.cache
def capture(device):
    """Each op's arguments."""
    with Calls() as calls:
        sum(output.square().sum() for output in every_step(device)).backward()
    return {
        op: {name: a.detach() if isinstance(a, torch.Tensor) else a for name, a in named.items()}
        for op, named in calls.arguments.items()
    }


@pytest.fixture
def samples(device):
    return capture(device)


@pytest.fixture
def launches():
    """Of the emulator, since a bad argument that gets through could break a real GPU's context."""
    with emulated_gpu() as names:
        yield names


def call(op, arguments):
    return getattr(torch.ops.switch_kernels, op)(*arguments.values())


@pytest.mark.kernels
@pytest.mark.parametrize("op", OPS)
def test_opcheck(samples, op):
    assert {n for n, a in samples[op].items() if a is None} <= {
        "capacity_factor",
        "capacity",
        "group_size",
    }
    arguments = [
        a.clone().requires_grad_(a.is_floating_point() and not op.endswith("_backward"))
        if isinstance(a, torch.Tensor)
        else a
        for a in samples[op].values()
    ]
    results = torch.library.opcheck(getattr(torch.ops.switch_kernels, op).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OPS)
def test_every_tensor_is_checked_before_any_launch(launches, op):
    arguments, accepted = capture(CPU)[op], []
    call(op, arguments)  # leaves a plan behind, which must not let bad arguments through
    launches.clear()
    for name, tensor in arguments.items():
        if not isinstance(tensor, torch.Tensor):
            continue
        faults = {"dtype": tensor.to(torch.complex64), "device": tensor.to("meta")}
        if (op, name) not in FREE_LENGTHS:
            faults["length"] = tensor[1:] if tensor.ndim else tensor[None]
        if tensor.ndim > 1 and (op, name) not in FREE_WIDTHS:
            faults["width"] = tensor[..., 1:]
        for kind, fault in faults.items():
            with contextlib.suppress(TypeError, ValueError):
                call(op, arguments | {name: fault})
                accepted.append((name, kind))
    assert (accepted, launches) == ([], [])


BAD_OPTIONS = {
    "capacity": [0, 2**31],
    "group_size": [0, 3],
    "top_k": [0, 4],
    "jitter": [-0.1, 1.0],
    "dropout": [-0.1, 1.0],
    "num_experts": [0, 4097],
    "shape": [[3, 5], [-2, -5]],
    "dtype": [torch.int32],
    "x_dtype": [torch.int32],
    "seed": [None],
    **{name: ["other"] for name in ("priority", "layout", "score", "activation")},
}


@pytest.mark.parametrize("op", OPS)
def test_a_bad_option_is_refused_or_changes_nothing(launches, op):
    """A backward op gets all of its forward op's options, and has no use for some."""
    arguments = capture(CPU)[op]
    expected = call(op, arguments)
    for name in BAD_OPTIONS.keys() & arguments.keys():
        for value in BAD_OPTIONS[name]:
            with contextlib.suppress(TypeError, ValueError):
                actual = call(op, arguments | {name: value})
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=f"{name}={value}")


def test_the_ops_need_a_gpu():
    index = torch.zeros(2, dtype=torch.int32)
    with pytest.raises(ValueError, match="takes CUDA tensors, got one on cpu"):
        torch.ops.switch_kernels.dispatch(torch.zeros(2, 8), index, index, FP32, FP32)


@pytest.mark.kernels
@pytest.mark.parametrize(
    "op",
    [
        *("combine", "combine_backward", "dispatch", "dispatch_backward", "expert_ffn"),
        *("expert_ffn_backward", "route_backward", "switch_layer_backward"),
    ],
)
def test_an_index_outside_its_tensor_acts_as_minus_one(samples, op):
    """The emulator also fails on any access outside the launch's tensors."""
    slot, results = samples[op]["slot"], []
    for outside in (-1, 30, 2**31 - 1, -(2**31)):
        changed = {"slot": slot.clone()}
        changed["slot"].view(-1)[::3] = outside
        if "token" in samples[op]:
            changed["token"] = samples[op]["token"].clone()
            changed["token"].view(-1)[slot.view(-1)[::3]] = outside
        results.append(call(op, samples[op] | changed))
    if op == "expert_ffn":
        results = [result[0] for result in results]  # the second result has unused rows
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
