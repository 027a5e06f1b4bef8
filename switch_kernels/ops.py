"""The ops in `torch.ops.switch_kernels`. Autograd lives above them, in the Functions.

Each op has a function that checks its arguments and allocates its outputs. That is the
op's fake implementation, and the first step of its real one.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from switch_kernels import checks, reference
from switch_kernels.checks import INDEX, KERNEL_FLOATS
from switch_kernels.runtime import backend

_library = torch.library.Library("switch_kernels", "DEF")
_FP32 = (torch.float32,)
_ROUTING_GRADS = (
    "Tensor logits, Tensor expert, Tensor counts, Tensor? grad_gate, Tensor? grad_logits, "
    "Tensor? grad_prob_sum, Tensor? grad_aux_loss, Tensor? grad_z_loss"
)


@functools.cache
def _kernels() -> ModuleType:
    """Imported on first use: the reference needs no Triton, and off Linux there is none."""
    backend.extension()
    from switch_kernels import kernels

    return kernels


def _define(schema: str, fake: Callable[..., Any], real: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"switch_kernels::{name}", fake, lib=_library)
    return getattr(torch.ops.switch_kernels, name).default


def _define_kernel(schema: str, new_outputs: Callable[..., Any]) -> Any:
    """An op whose outputs are filled by the function of the same name in `kernels`."""
    name = schema.partition("(")[0]

    def real(*args: Any) -> Any:
        device = args[0].device
        if not backend.runs_kernels(device):
            raise ValueError(f"switch_kernels::{name} takes CUDA tensors, got one on {device}")
        kernels = _kernels()
        return kernels.run(new_outputs, getattr(kernels, name), args)

    return _define(schema, new_outputs, real)


def _define_grouped(schema: str, output_shape: Callable[..., tuple[int, ...]]) -> Any:
    """An op that `reference` computes too, and that torch's `grouped_mm` sometimes can."""
    name = schema.partition("(")[0]

    def new_output(*args: Tensor) -> Tensor:
        return args[0].new_empty(output_shape(*args))

    def real(*args: Tensor) -> Tensor:
        if backend.runs_kernels(args[0].device) and not reference.has_float64(*args):
            output_shape(*args)  # for its checks
            return getattr(_kernels(), name)(new_output, *args)
        out = new_output(*args)
        getattr(reference, name)(out, *args)
        return out

    return _define(schema, new_output, real)


def _new_routing(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    capacity: int,
    groups: int,
    by_gate: bool,
    packed: bool,
    seed: Tensor | None,
    jitter: float,
) -> tuple[Tensor, ...]:
    """`Routing`'s tensors, in order. Without a weight, x holds the logits."""
    if weight is not None:
        experts = checks.router(x, weight, bias, KERNEL_FLOATS)
    elif bias is None and seed is None:
        experts = checks.logits(x, KERNEL_FLOATS)
    else:
        raise ValueError("bias and seed need a weight, got weight=None")
    checks.mask(mask, x)
    _check_jitter(seed, jitter, x.device)
    tokens = x.numel() // x.shape[-1]
    checks.count("capacity", capacity, most=checks.MAX_ROWS)
    checks.count("groups", groups, 0 if tokens == 0 else 1, checks.MAX_ROWS)
    if tokens != 0 and tokens % groups != 0:
        raise ValueError(f"groups must divide the {tokens} tokens, got {groups}")
    if not packed:
        checks.padded_rows(experts, groups, capacity)
    expert = x.new_empty(tokens, dtype=torch.int32)
    gate = x.new_empty(tokens, dtype=torch.float32)
    ints, floats = expert.new_empty, gate.new_empty
    token = ints(tokens) if packed else ints(experts, groups * capacity)
    per_token = (expert, gate, ints(tokens), token, floats(tokens, experts))
    per_expert = (ints(experts), ints(experts), ints(experts), floats(experts))
    return (*per_token, *per_expert, floats(()), floats(()))


def _check_jitter(seed: Tensor | None, jitter: float, device: torch.device) -> None:
    if seed is not None:
        checks.tensor("seed", seed, INDEX, (), device)
        checks.number("jitter", jitter)
    elif jitter:
        raise ValueError(f"jitter={jitter} needs a seed, got seed=None")


def _new_logits_grad(
    dtype: torch.dtype, logits: Tensor, expert: Tensor, counts: Tensor, *grads: Tensor | None
) -> Tensor:
    checks.logits(logits, _FP32)
    shape, device = logits.shape, logits.device
    if len(shape) != 2:
        raise ValueError(f"logits must be [tokens, num_experts], got {list(shape)}")
    per_token, per_expert = (shape[0],), (shape[1],)
    checks.tensor("expert", expert, INDEX, per_token, device)
    checks.tensor("counts", counts, INDEX, per_expert, device)
    names = ("grad_gate", "grad_logits", "grad_prob_sum", "grad_aux_loss", "grad_z_loss")
    for name, grad, size in zip(names, grads, (per_token, shape, per_expert, (), ()), strict=True):
        if grad is not None:
            checks.tensor(name, grad, _FP32, size, device)
    checks.dtype("dtype", dtype, KERNEL_FLOATS)
    return logits.new_empty(shape, dtype=dtype)


def _new_route_grads(
    x: Tensor,
    weight: Tensor,
    slot: Tensor,
    grad_buffer: Tensor | None,
    seed: Tensor | None,
    jitter: float,
    masked: bool,
    need_x: bool,
    need_weight: bool,
    logits: Tensor,
    *routing_grads: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the logits, x and the weight. One that is not needed is empty."""
    experts = checks.router(x, weight, None, KERNEL_FLOATS)
    width, device = x.shape[-1], x.device
    tokens = x.numel() // width
    checks.tensor("logits", logits, _FP32, (tokens, experts), device)
    checks.tensor("slot", slot, INDEX, (tokens,), device)
    _check_jitter(seed, jitter, device)
    if grad_buffer is not None:
        checks.rows("grad_buffer", grad_buffer, KERNEL_FLOATS, device)
        checks.width("grad_buffer", grad_buffer, width)
    # The aux loss's share of the logits' gradient, near 1e-8, would underflow in fp16.
    dtype = torch.bfloat16 if x.dtype is torch.bfloat16 else torch.float32
    return (
        _new_logits_grad(dtype, logits, *routing_grads),
        x.new_empty(x.shape if need_x else 0),
        weight.new_empty(weight.shape if need_weight else 0),
    )


def _new_gathered(source: Tensor, index: Tensor, dtype: torch.dtype) -> Tensor:
    checks.rows("source", source, KERNEL_FLOATS)
    checks.tensor("index", index, INDEX, device=source.device)
    checks.count("index.numel()", index.numel(), 0, checks.MAX_ROWS)
    checks.dtype("dtype", dtype, KERNEL_FLOATS)
    return source.new_empty((*index.shape, source.shape[-1]), dtype=dtype)


def _new_combined(source: Tensor, slot: Tensor, gate: Tensor, residual: Tensor | None) -> Tensor:
    checks.tensor("gate", gate, _FP32, (slot.numel(),), source.device)
    if residual is None:
        return _new_gathered(source, slot, source.dtype)
    shape = (*slot.shape, *source.shape[-1:])
    checks.tensor("residual", residual, KERNEL_FLOATS, shape, source.device)
    return _new_gathered(source, slot, torch.promote_types(source.dtype, residual.dtype))


def _new_combine_grads(
    grad: Tensor, expert_out: Tensor, gate: Tensor, slot: Tensor, token: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `expert_out` and the gate."""
    device = grad.device
    rows = checks.rows("expert_out", expert_out, KERNEL_FLOATS, device)
    tokens = checks.rows("grad", grad, (expert_out.dtype, torch.float32))
    checks.width("grad", grad, expert_out.shape[-1])
    checks.tensor("gate", gate, _FP32, (tokens,), device)
    checks.tensor("slot", slot, INDEX, (tokens,), device)
    checks.tensor("token", token, INDEX, device=device)
    if token.numel() != rows:
        raise ValueError(f"token must have an entry for each of {rows} rows, got {token.numel()}")
    return expert_out.new_empty(expert_out.shape), gate.new_empty(tokens)


def _grouped_matmul_shape(rows: Tensor, weight: Tensor, offsets: Tensor) -> tuple[int, ...]:
    _check_grouped_rows("rows", rows, offsets)
    checks.tensor("weight", weight, checks.FLOATS, device=rows.device)
    experts, width = offsets.shape[0], rows.shape[1]
    if weight.ndim != 3 or weight.shape[0] != experts or weight.shape[2] != width:
        raise ValueError(f"weight must be [{experts}, out, {width}], got {list(weight.shape)}")
    checks.count("weight.shape[1]", weight.shape[1])
    return rows.shape[0], weight.shape[1]


def _grouped_outer_shape(left: Tensor, right: Tensor, offsets: Tensor) -> tuple[int, ...]:
    _check_grouped_rows("left", left, offsets)
    _check_grouped_rows("right", right, offsets)
    checks.tensor("right", right, (left.dtype,), (left.shape[0], right.shape[1]))
    return offsets.shape[0], left.shape[1], right.shape[1]


def _check_grouped_rows(name: str, rows: Tensor, offsets: Tensor) -> None:
    checks.rows(name, rows, checks.FLOATS)
    if rows.ndim != 2:
        raise ValueError(f"{name} must be [rows, width], got {list(rows.shape)}")
    checks.tensor("offsets", offsets, INDEX, (offsets.numel(),), rows.device)
    checks.count("num_experts (len(offsets))", offsets.shape[0], most=checks.MAX_EXPERTS)


route = _define_kernel(
    "route(Tensor x, Tensor? weight, Tensor? bias, Tensor? mask, SymInt capacity, SymInt groups, "
    f"bool by_gate, bool packed, Tensor? seed, float jitter) -> ({', '.join(['Tensor'] * 11)})",
    _new_routing,
)
route_backward = _define_kernel(
    "route_backward(Tensor x, Tensor weight, Tensor slot, Tensor? grad_buffer, Tensor? seed, "
    f"float jitter, bool masked, bool need_x, bool need_weight, {_ROUTING_GRADS}) "
    "-> (Tensor, Tensor, Tensor)",
    _new_route_grads,
)
logits_backward = _define_kernel(
    f"logits_backward({_ROUTING_GRADS}, ScalarType dtype) -> Tensor",
    lambda *args: _new_logits_grad(args[-1], *args[:-1]),
)
gather = _define_kernel(
    "gather(Tensor source, Tensor index, ScalarType dtype) -> Tensor", _new_gathered
)
combine = _define_kernel(
    "combine(Tensor source, Tensor slot, Tensor gate, Tensor? residual) -> Tensor", _new_combined
)
combine_backward = _define_kernel(
    "combine_backward(Tensor grad, Tensor expert_out, Tensor gate, Tensor slot, Tensor token) "
    "-> (Tensor, Tensor)",
    _new_combine_grads,
)
grouped_matmul = _define_grouped(
    "grouped_matmul(Tensor rows, Tensor weight, Tensor offsets) -> Tensor", _grouped_matmul_shape
)
grouped_outer = _define_grouped(
    "grouped_outer(Tensor left, Tensor right, Tensor offsets) -> Tensor", _grouped_outer_shape
)
