"""Plans the launches of the extension's row kernels."""

from typing import Any

import torch

from switch_kernels.routing import top_k_of
from switch_kernels.runtime.buffers import Blank, Buffer
from switch_kernels.runtime.plan import Made, Plan

_DTYPES = {torch.bfloat16: 0, torch.float16: 1, torch.float32: 2}  # `Dtype` in csrc/rows.h


def _launch(
    plan: Plan, name: str, matrices: list[Buffer | None], vectors: list[Any], choices: int
) -> None:
    """Passes the addresses, each matrix's dtype, row count and stride, the width and k."""
    rows = [matrix and plan.rows(matrix) for matrix in matrices]
    layouts = [(_DTYPES[r.dtype], r.shape[0], r.strides[0]) if r else (0, 0, 0) for r in rows]
    width = next(r.shape[1] for r in rows if r)
    plan.extension(name, [*rows, *map(plan.dense, vectors)], *layouts, width, choices)


def gather_rows(plan: Plan, out: Blank, source: Buffer, index: Buffer, choices: int = 1) -> Buffer:
    """`out = source[index]`, summed over the choices, with zeros where the index names no row."""
    result = plan.new(*out)
    _launch(plan, "gather", [result, source], [index], choices)
    return result


def combine_rows(
    plan: Plan,
    out: Blank,
    source: Buffer,
    slot: Buffer,
    choices: int,
    gate: Buffer | None = None,
    residual: Buffer | None = None,
) -> Buffer:
    """`out = gate * source[slot]`, summed over the choices, plus the residual."""
    if gate is None:
        return gather_rows(plan, out, source, slot, choices)
    result = plan.new(*out)
    _launch(plan, "combine", [result, source, residual], [slot, gate], choices)
    return result


def dispatch(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """A gather by `token`."""
    return {"buffer": gather_rows(plan, blanks["buffer"], inputs.x, inputs.token)}


def dispatch_backward(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """A gather by `slot`."""
    grad, slot = inputs.grad_buffer, inputs.slot
    return {"grad_x": gather_rows(plan, blanks["grad_x"], grad, slot, top_k_of(slot))}


def combine(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """A scaled gather by `slot`."""
    source, slot, scaled = inputs.expert_out, inputs.slot, (inputs.gate, inputs.residual)
    return {"y": combine_rows(plan, blanks["y"], source, slot, top_k_of(slot), *scaled)}


def combine_backward(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """The gradients of `expert_out` and the gate, in one launch."""
    made = plan.outputs(blanks)
    matrices = [made["grad_expert_out"], inputs.grad_y, inputs.expert_out]
    vectors = [made["grad_gate"], inputs.gate, inputs.slot, inputs.token]
    _launch(plan, "combine_backward", matrices, vectors, top_k_of(inputs.slot))
    return made
