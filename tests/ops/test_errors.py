"""Bad arguments are refused by name, before any launch."""

import dataclasses
import math

import pytest
import torch

import switch_kernels as sk
from tests.support.emulator import emulated_gpu

X, WEIGHT = torch.zeros(2, 3, 8), torch.zeros(4, 8)
ROUTING = sk.route(X, WEIGHT, capacity=2)
BUFFER = torch.zeros(4, 2, 8)
HUGE = torch.zeros(1, 8).expand(2**31, 8)

BAD_ROUTER_ARGUMENTS = [
    ({"x": [[1.0]]}, "x must be a tensor, got list"),
    ({"x": X.int()}, "x's dtype must be one of .*float32.*got torch.int32"),
    ({"x": X.to_sparse()}, "x must be a dense tensor"),
    ({"x": torch.zeros(())}, r"x must be \[..., width\]"),
    ({"x": X[..., :0], "weight": WEIGHT[:, :0]}, "width above 0"),
    ({"x": HUGE}, "x has 2147483648 rows; at most 2147483647"),
    ({"weight": WEIGHT.T}, r"weight must be \[num_experts, 8\].*got \[8, 4\].*weight.T"),
    ({"weight": WEIGHT.to("meta")}, "weight is on meta, but must be on cpu"),
    ({"weight": WEIGHT[:0]}, "num_experts .* from 1 to 4096, got 0"),
    ({"weight": torch.zeros(4097, 8)}, "num_experts .* from 1 to 4096, got 4097"),
    ({"bias": torch.zeros(3)}, r"bias must have shape \[4\], got \[3\]"),
    ({"mask": torch.ones(2, 3)}, "mask has dtype torch.float32.*additive"),
    ({"mask": torch.ones(6, dtype=torch.bool)}, r"mask must have shape \[2, 3\], got \[6\]"),
    ({"mask": torch.ones(2, 3, dtype=torch.bool, device="meta")}, "mask is on meta"),
    ({"capacity": 0}, "capacity must be from 1 to .* got 0"),
    ({"capacity": 1.5}, "capacity must be an integer, got 1.5"),
    ({"capacity": True}, "capacity must be an integer, got True"),
    ({"capacity": 2**29}, "needs 2147483648 buffer rows"),
    ({"capacity_factor": 0}, r"capacity_factor must be in \(0, inf\), got 0"),
    ({"capacity_factor": -1.0}, "capacity_factor .* got -1.0"),
    ({"capacity_factor": math.nan}, "capacity_factor .* got nan"),
    ({"capacity_factor": math.inf}, "capacity_factor .* got inf"),
    ({"capacity_factor": "1"}, "capacity_factor must be a number, got '1'"),
    ({"capacity_factor": None}, "capacity_factor=None needs layout='packed'"),
    ({"group_size": 4}, "group_size must divide the 6 tokens, got 4"),
    ({"group_size": 0}, "group_size must be at least 1, got 0"),
    ({"priority": "probs"}, "priority must be one of 'position', 'gate', got 'probs'"),
    ({"layout": "dense"}, "layout must be one of 'padded', 'packed', got 'dense'"),
    ({"top_k": 0}, "top_k .* got 0"),
    ({"top_k": 5}, "top_k .* got 5"),
    ({"top_k": 33, "weight": torch.zeros(64, 8)}, "top_k .*32.* got 33"),
    ({"top_k": 2.0}, "top_k must be an integer, got 2.0"),
    ({"top_k": True}, "top_k must be an integer, got True"),
    ({"top_k": 2, "x": HUGE[: 2**30], "layout": "packed"}, "2147483648"),
    ({"score": "tanh"}, "score must be one of 'softmax', 'sigmoid', got 'tanh'"),
    ({"normalize": "no"}, "normalize .*'no'"),
    ({"choice_bias": [0.0] * 4}, "choice_bias must be a tensor, got list"),
    ({"choice_bias": torch.zeros(3)}, r"choice_bias must have shape \[4\], got \[3\]"),
    ({"choice_bias": torch.zeros(4).int()}, "choice_bias.*int32"),
    ({"choice_bias": torch.zeros(4, device="meta")}, "choice_bias is on meta"),
    ({"jitter": 1}, "jitter .* got 1"),
    ({"jitter": -0.1}, "jitter .* got -0.1"),
    ({"topk": 2}, "topk"),
]


def assert_refused(call, message):
    with emulated_gpu() as launches, pytest.raises((TypeError, ValueError), match=message):
        call()
    assert launches == []


@pytest.mark.parametrize(("arguments", "message"), BAD_ROUTER_ARGUMENTS)
def test_router_arguments(arguments, message):
    arguments = {"x": X, "weight": WEIGHT, **arguments}
    for route in (sk.route, sk.route_and_dispatch, sk.reference.route_and_dispatch):
        assert_refused(lambda route=route: route(**arguments), message)


CHOICES = {"expert": torch.zeros(2, 3, 2).long(), "gate": torch.ones(2, 3, 2), "num_experts": 4}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"expert": [[0, 1]]}, "expert must be a tensor, got list"),
        ({"expert": CHOICES["gate"]}, "expert.*float32"),
        ({"expert": torch.tensor(0), "gate": torch.tensor(1.0)}, "expert"),
        ({"expert": torch.zeros(2, 0).long(), "gate": torch.zeros(2, 0)}, "expert|top_k"),
        ({"expert": torch.zeros(2, 33).long(), "gate": torch.zeros(2, 33)}, "33"),
        ({"gate": CHOICES["expert"]}, "gate.*int64"),
        ({"gate": torch.ones(6, 2)}, r"gate .*\[6, 2\]"),
        ({"gate": torch.ones(2, 3, 2, device="meta")}, "meta"),
        ({"num_experts": 0}, "num_experts .* got 0"),
        ({"num_experts": 4097}, "num_experts .* got 4097"),
        ({"mask": torch.ones(2, 3, 2, dtype=torch.bool)}, r"mask must have shape \[2, 3\]"),
        ({"group_size": 4}, "group_size must divide the 6 tokens, got 4"),
        ({"capacity_factor": None}, "capacity_factor=None needs layout='packed'"),
        ({"normalize": True}, "normalize"),
    ],
)
def test_route_choices_arguments(arguments, message):
    for api in (sk, sk.reference):
        assert_refused(lambda api=api: api.route_choices(**CHOICES | arguments), message)


PACKED = sk.route(X, WEIGHT, layout="packed")
FFN = {"x": X, "routing": PACKED, "w_in": torch.zeros(4, 6, 8), "w_out": torch.zeros(4, 5, 6)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X[:1]}, r"x .*\[1, 3, 8\]"),
        ({"x": X.half()}, "float16"),
        ({"routing": None}, "routing must be a Routing, got NoneType"),
        ({"routing": ROUTING}, "packed"),
        ({"routing": dataclasses.replace(PACKED, offsets=PACKED.offsets.long())}, "offsets"),
        ({"routing": dataclasses.replace(PACKED, token=PACKED.token[:2])}, "routing.token"),
        ({"w_in": None}, "w_in must be a tensor"),
        ({"w_in": torch.zeros(3, 6, 8)}, r"w_in .*\[3, 6, 8\]"),
        ({"w_in": torch.zeros(4, 8, 6)}, r"w_in .*\[4, 8, 6\]"),
        ({"w_in": torch.zeros(6, 8)}, r"w_in .*\[6, 8\]"),
        ({"w_in": torch.zeros(4, 6, 8, device="meta")}, "w_in is on meta"),
        ({"w_out": torch.zeros(4, 6, 5)}, "w_out"),
        ({"w_out": torch.zeros(3, 5, 6)}, r"w_out .*\[3, 5, 6\]"),
        ({"w_out": torch.zeros(4, 5, 6).half()}, "weight has dtype torch.float16"),
        ({"activation": "swiglu"}, "w_in|w_out"),
        ({"activation": "swiglu", "w_in": torch.zeros(4, 13, 8)}, "w_in"),
        ({"activation": "tanh"}, "activation .* got 'tanh'"),
        ({"b_in": torch.zeros(6)}, r"b_in must have shape \[4, 6\], got \[6\]"),
        ({"b_out": torch.zeros(4, 8)}, r"b_out must have shape \[4, 5\], got \[4, 8\]"),
        ({"residual": X}, r"residual must have shape \[2, 3, 5\], got \[2, 3, 8\]"),
        ({"dropout": 1}, "dropout .* got 1"),
        ({"dropout": -0.5}, "dropout .* got -0.5"),
    ],
)
def test_expert_ffn_arguments(arguments, message):
    for api in (sk, sk.reference):
        assert_refused(lambda api=api: api.expert_ffn(**FFN | arguments), message)


def changed(**fields):
    return dataclasses.replace(ROUTING, **fields)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.expert_capacity(-1, 2, 1), "tokens must be at least 0, got -1"),
        (lambda: sk.expert_capacity(4, 0, 1), "num_experts must be at least 1, got 0"),
        (lambda: sk.route_logits(torch.zeros(2, 4097)), "num_experts .* got 4097"),
        (lambda: sk.dispatch(X[:1], ROUTING), r"x must have .* \[2, 3\].* got \[1, 3, 8\]"),
        (lambda: sk.dispatch(X.transpose(0, 1), ROUTING), r"x must have .* got \[3, 2, 8\]"),
        (lambda: sk.dispatch(X, None), "routing must be a Routing, got NoneType"),
        (lambda: sk.dispatch(X.to("meta"), ROUTING), "routing.slot is on cpu, but must be on meta"),
        (lambda: sk.dispatch(X, changed(token=ROUTING.token[:2])), "routing.token must have shape"),
        (lambda: sk.combine(BUFFER[:3], ROUTING), r"expert_out must have .* \[4, 2\].* got \[3,"),
        (lambda: sk.combine(BUFFER.transpose(0, 1), ROUTING), "expert_out must have"),
        (lambda: sk.combine(BUFFER, ROUTING, X[0]), r"residual must have shape \[2, 3, 8\]"),
        (lambda: sk.combine(BUFFER, changed(slot=ROUTING.slot.long())), "routing.slot's dtype"),
        (lambda: sk.combine(BUFFER, changed(gate=ROUTING.gate[:5])), "routing.gate must have"),
        (lambda: sk.combine(BUFFER, changed(gate=ROUTING.gate.half())), "routing.gate's dtype"),
        (lambda: sk.grouped_linear(X[0], BUFFER, ROUTING.offsets[:3]), r"weight must be \[3,"),
        (lambda: sk.grouped_linear(X[0], BUFFER, [1, 2, 3, 3]), "offsets must be a tensor"),
        (lambda: sk.grouped_linear(X[0].half(), BUFFER, ROUTING.offsets), "the two must match"),
        (lambda: sk.grouped_linear(X[0], BUFFER, ROUTING.offsets, X[0]), r"bias .*\[4, 2\]"),
        (lambda: sk.SwitchLayer(8, 4, 2)(X, residual=X[0]), r"residual must have shape \[2, 3, 8"),
        (lambda: sk.SwitchLayer(8, 4, 2)(X, mask=X[..., 0]), "mask has dtype torch.float32"),
        (lambda: sk.SwitchLayer(8, 4, 2)(X.half()), "float16"),
        (lambda: sk.SwitchLayer(8, 4, 2, device="meta")(X), "meta"),
        (lambda: sk.routing_report(X), "routing must be a Routing"),
        (lambda: sk.SwitchLayer(4, 4, 2)(X), r"x must be \[..., 4\], got \[2, 3, 8\]"),
    ],
)
def test_other_arguments(call, message):
    assert_refused(call, message)


@pytest.mark.parametrize(
    "option",
    [
        {"d_model": 0},
        {"d_ff": 1.5},
        {"num_experts": 4097},
        {"capacity_factor": 0},
        {"eval_capacity_factor": -1},
        {"capacity": 0},
        {"group_size": -2},
        {"priority": "random"},
        {"aux_loss_weight": -1},
        {"z_loss_weight": math.nan},
        {"jitter": 1},
        {"dropout": 1.5},
        {"activation": "tanh"},
        {"top_k": 3},
        {"top_k": 0},
        {"score": "tanh"},
        {"normalize": "no"},
        {"expert_bias": True, "experts": torch.nn.Identity()},
        {"experts": len},
        {"dtype": torch.int8},
        {"dropout": 0.1, "experts": torch.nn.Identity()},
    ],
    ids=str,
)
def test_layer_options(option):
    arguments = {"d_model": 4, "d_ff": 4, "num_experts": 2, **option}
    assert_refused(lambda: sk.SwitchLayer(**arguments), next(iter(option)))


def test_an_index_out_of_range_names_no_row(device):
    x = torch.ones(2, 8, device=device, requires_grad=True)
    routing = sk.route_logits(torch.zeros(2, 1, device=device), layout="packed")
    wild = torch.tensor([2, -7], dtype=torch.int32, device=device)
    routing = dataclasses.replace(routing, slot=wild, token=wild)
    outputs = sk.dispatch(x, routing), sk.combine(x, routing)
    assert not torch.cat([*outputs, *torch.autograd.grad(sum(outputs).sum(), x)]).any()
