"""The routing ops: from tokens, from logits, and from the caller's choices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from switch_kernels import checks
from switch_kernels.checks import FP32, INDEX, KERNEL_FLOATS, Dtypes
from switch_kernels.ops.op import Op, wanted
from switch_kernels.ops.records import gradients, record
from switch_kernels.options import Options, count_rows, queues, validated
from switch_kernels.routing import per_choice
from switch_kernels.runtime.buffers import Blank

_PLAN, _BACKWARD_PLAN = "switch_kernels.ops.route.plan", "switch_kernels.ops.route.backward_plan"


class RouteInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    mask: Tensor | None = None
    choice_bias: Tensor | None = None
    seed: Tensor | None = None


class LogitsInputs(NamedTuple):
    x: Tensor
    mask: Tensor | None = None
    choice_bias: Tensor | None = None


class GivenChoices(NamedTuple):
    given_gate: Tensor
    given_expert: Tensor
    mask: Tensor | None = None


class Slots(NamedTuple):
    gate: Tensor  # first, since `opcheck` adds every output to the first one in place
    expert: Tensor
    slot: Tensor
    token: Tensor
    counts: Tensor
    kept: Tensor
    offsets: Tensor


Routed = record("Routed", Slots, logits=Tensor, prob_sum=Tensor, aux_loss=Tensor, z_loss=Tensor)
RoutingGrads = record(
    "RoutingGrads",
    record("Saved", logits=Tensor, expert=Tensor, counts=Tensor),
    gradients("gate", "logits", "prob_sum", "aux_loss", "z_loss"),
)
RouterGrads = record(
    "RouterGrads",
    record("Saved", x=Tensor, weight=Tensor, bias=Tensor | None, slot=Tensor, seed=Tensor | None),
    RoutingGrads,
)


def check_router(inputs: Any, dtypes: Dtypes = checks.FLOATS) -> int:
    """x is `[..., d]`, the weight `[N, d]` and the bias `[N]`. Returns N."""
    x, weight = inputs.x, inputs.weight
    checks.rows("x", x, dtypes)
    checks.tensor("weight", weight, dtypes, device=x.device)
    shape, d = weight.shape, x.shape[-1]
    if len(shape) != 2 or shape[1] != d:
        raise ValueError(
            f"weight must be [num_experts, {d}] to match x, got {list(shape)}; "
            "pass a [d, num_experts] matrix as weight.T"
        )
    checks.optional("bias", inputs.bias, dtypes, shape[:1], x.device)
    return checks.count("num_experts (weight.shape[0])", shape[0], most=checks.MAX_EXPERTS)


def check_logits(logits: Tensor, dtypes: Dtypes = checks.FLOATS) -> int:
    """`logits` is `[..., N]`. Returns N."""
    checks.rows("logits", logits, dtypes)
    return checks.count("num_experts (logits.shape[-1])", logits.shape[-1], most=checks.MAX_EXPERTS)


def check_selection(inputs: Any, experts: int, dtypes: Dtypes = checks.FLOATS) -> None:
    """The mask and the choice bias fit x."""
    checks.mask(inputs.mask, inputs.x)
    checks.optional("choice_bias", inputs.choice_bias, dtypes, (experts,), inputs.x.device)


def check_choices(inputs: GivenChoices, dtypes: Dtypes = checks.FLOATS) -> int:
    """The experts and gates are `[..., k]`. Returns k."""
    gate, expert = inputs.given_gate, inputs.given_expert
    checks.rows("expert", expert, (torch.int32, torch.int64))
    checks.tensor("gate", gate, dtypes, expert.shape, expert.device)
    checks.mask(inputs.mask, gate)
    return gate.shape[-1]


def check_seed(inputs: Any, needed: bool) -> None:
    """There is a seed if one is needed."""
    if needed or inputs.seed is not None:
        checks.tensor("seed", inputs.seed, INDEX, (), inputs.x.device)


def new_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that each replay of a CUDA graph gets new noise."""
    return torch.randint(2**31 - 1, (), dtype=torch.int32, device=device)


def _slots(options: Any, tokens: int, experts: int) -> dict[str, Blank]:
    choices, per_expert = per_choice(tokens, options.top_k), Blank((experts,), torch.int32)
    return {
        "expert": Blank(choices, torch.int32),
        "gate": Blank(choices, torch.float32),
        "slot": Blank(choices, torch.int32),
        "token": Blank(queues(options, tokens, experts).buffer_shape, torch.int32),
        **dict.fromkeys(("counts", "kept", "offsets"), per_expert),
    }


def describe_routing(inputs: Any, options: Any, experts: int) -> dict[str, Blank]:
    """The fields of `Routed`."""
    check_selection(inputs, experts, KERNEL_FLOATS)
    tokens = count_rows(inputs.x)
    return {
        **_slots(validated(options, experts), tokens, experts),
        "logits": Blank((tokens, experts), torch.float32),
        "prob_sum": Blank((experts,), torch.float32),
        **dict.fromkeys(("aux_loss", "z_loss"), Blank((), torch.float32)),
    }


def _check_routing_grads(inputs: Any, options: Any) -> None:
    experts, device = check_logits(inputs.logits, FP32), inputs.logits.device
    tokens = count_rows(inputs.logits)
    choices = per_choice(tokens, validated(options, experts).top_k)
    checks.tensor("logits", inputs.logits, FP32, (tokens, experts))
    checks.tensor("expert", inputs.expert, INDEX, choices, device)
    checks.tensor("counts", inputs.counts, INDEX, (experts,), device)
    shapes = {"gate": choices, "logits": (tokens, experts), "prob_sum": (experts,)}
    for name, shape in (shapes | {"aux_loss": (), "z_loss": ()}).items():
        checks.optional(f"grad_{name}", getattr(inputs, f"grad_{name}"), FP32, shape, device)


def describe_router_grads(inputs: Any, options: Any) -> dict[str, Blank]:
    """The gradients of x, the weight and the bias."""
    experts, device = check_router(inputs, KERNEL_FLOATS), inputs.x.device
    checks.tensor("logits", inputs.logits, FP32, (count_rows(inputs.x), experts), device)
    _check_routing_grads(inputs, options)
    checks.tensor("slot", inputs.slot, INDEX, inputs.expert.shape, device)
    check_seed(inputs, options.jitter > 0)
    return wanted(inputs, options.needs, "x", "weight", "bias")


def router_flops(inputs: Any, options: Any) -> int:
    """Of the router's product, or of those of its two gradients that are needed."""
    products = len({"x", "weight"} & {*options.needs.split()}) if hasattr(options, "needs") else 1
    return 2 * products * inputs.x.numel() * inputs.weight.shape[0]


# `dtype` is the buffer's, or None for no buffer. `masked` says whether there is a mask.
_RouteOptions = record("RouteOptions", Options, dtype=torch.dtype | None, masked=bool)
_LogitsOptions = record("LogitsOptions", Options, dtype=torch.dtype)  # that of the logits


class RouteBackward(Op):
    name, planner = "route_backward", f"{_BACKWARD_PLAN}:route_backward"
    Inputs = record("Inputs", RouterGrads, gradients("buffer"))
    Options = record("Options", _RouteOptions, needs=str)
    Outputs = gradients("x", "weight", "bias")
    flops = router_flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        blanks = describe_router_grads(inputs, options)
        if inputs.grad_buffer is not None:
            checks.rows("grad_buffer", inputs.grad_buffer, KERNEL_FLOATS, inputs.x.device)
            checks.width("grad_buffer", inputs.grad_buffer, inputs.x.shape[-1])
        return blanks


class Route(Op):
    """Routes tokens and, given the buffer's dtype, dispatches them."""

    name, planner = "route", f"{_PLAN}:route"
    Inputs, Options, Outputs = RouteInputs, _RouteOptions, record("Outputs", Routed, buffer=Tensor)
    backward, flops = RouteBackward(), router_flops

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        blanks = describe_routing(inputs, options, check_router(inputs, KERNEL_FLOATS))
        check_seed(inputs, options.jitter > 0)
        if options.dtype is not None:
            checks.dtype("dtype", options.dtype, KERNEL_FLOATS)
            blanks["buffer"] = Blank((*blanks["token"].shape, inputs.x.shape[-1]), options.dtype)
        return blanks


class RouteLogitsBackward(Op):
    name, planner = "route_logits_backward", f"{_BACKWARD_PLAN}:route_logits_backward"
    Inputs, Outputs = RoutingGrads, gradients("x")
    Options = record("Options", _LogitsOptions, needs=str)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        _check_routing_grads(inputs, options)
        checks.dtype("dtype", options.dtype, KERNEL_FLOATS)
        return {"grad_x": Blank(inputs.logits.shape, options.dtype)}


class RouteLogits(Op):
    name, planner = "route_logits", f"{_PLAN}:route"
    Inputs, Options, Outputs = LogitsInputs, _LogitsOptions, Routed
    backward = RouteLogitsBackward()

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        if options.jitter:
            raise ValueError(f"jitter needs the router's input, got logits and {options.jitter}")
        return describe_routing(inputs, options, check_logits(inputs.x, KERNEL_FLOATS))


_ChoicesOptions = record("ChoicesOptions", Options, num_experts=int, dtype=torch.dtype)


class RouteChoicesBackward(Op):
    name, planner = "route_choices_backward", f"{_BACKWARD_PLAN}:route_choices_backward"
    Inputs, Outputs = record("Inputs", expert=Tensor, grad_gate=Tensor), gradients("given_gate")
    Options = record("Options", _ChoicesOptions, needs=str)

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        checks.tensor("expert", inputs.expert, INDEX)
        checks.tensor(
            "grad_gate", inputs.grad_gate, FP32, inputs.expert.shape, inputs.expert.device
        )
        checks.dtype("dtype", options.dtype, KERNEL_FLOATS)
        return {"grad_given_gate": Blank(inputs.expert.shape, options.dtype)}


class RouteChoices(Op):
    name, planner = "route_choices", f"{_PLAN}:route_choices"
    Inputs, Options, Outputs = GivenChoices, _ChoicesOptions, Slots
    backward = RouteChoicesBackward()

    def describe(self, inputs: Any, options: Any) -> dict[str, Blank]:
        top_k = check_choices(inputs, KERNEL_FLOATS)
        checks.count("top_k", options.top_k, top_k, top_k)
        experts = checks.count("num_experts", options.num_experts, most=checks.MAX_EXPERTS)
        return _slots(validated(options, top_k), count_rows(inputs.given_gate), experts)


route, route_logits, route_choices = Route(), RouteLogits(), RouteChoices()
