"""Plans the router's forward pass: choose or count, scan, and assign."""

from typing import Any

import torch

from switch_kernels import checks
from switch_kernels.ops.route.choose import choose_kernel, logits_kernel
from switch_kernels.ops.route.one_tile import route_one_tile_kernel
from switch_kernels.ops.route.slots import FILL_ROWS, assign_kernel
from switch_kernels.ops.route.tallies import count_kernel, scan_kernel
from switch_kernels.ops.rows.plan import gather_rows
from switch_kernels.options import count_rows, queues
from switch_kernels.runtime.buffers import Blank, Buffer, block_for, cdiv, power_of_two
from switch_kernels.runtime.plan import Made, Named, Plan
from switch_kernels.runtime.tuning import Config, operands

# Up to here one tile holds all of a token's logits. Past it the router is compute-bound, and a
# matmul of its own pays.
MAX_FUSED_EXPERTS = 128
# The logits that a program holds in registers at a time, when it loads them.
LOGITS_PER_STEP = 4096
# Up to this many tallies, each program of `assign` adds them up sooner than a launch would.
_FEW_TALLIES = 4096
_GIVEN_CHOICES = Config(rows=64, warps=4)
_GIVEN_STEPS = 4


def route(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """Routes x, and fills the buffer if there is one. Without a weight, x holds the logits."""
    made = plan.outputs(blanks, but=("buffer",))
    x, weight = plan.rows(inputs.x), getattr(inputs, "weight", None)
    tokens, experts = made["logits"].shape
    named: Named = common_arguments(options, tokens, experts) | made
    named |= {
        "x": x,
        "x_stride": x.strides[0],
        "weight": weight,
        "bias": weight and plan.dense(inputs.bias),
        "mask": plan.dense(inputs.mask),
        "choice_bias": plan.dense(inputs.choice_bias),
        "seed": inputs.seed if options.jitter else None,
        "WIDTH": x.shape[1],
        "WEIGHT_STRIDES": weight and weight.strides,
    }
    # Jittered tokens stay in fp32: in bf16, a jitter of 0.01 would leave four distinct factors.
    kind = operands(torch.float32 if options.jitter else x.dtype, (weight or x).dtype)
    if weight is not None and experts > MAX_FUSED_EXPERTS:
        config = plan.config("logits", kind, experts, tokens)
        tile = {"ROWS": config.rows, "COLUMNS": config.columns}
        programs = cdiv(tokens, config.rows) * cdiv(experts, config.columns)
        depth = block_for(x.shape[1], config.depth)
        plan.triton(logits_kernel, programs, config, named, **tile, DEPTH=depth)
        named |= dict.fromkeys(("weight", "bias", "seed", "logits", "WEIGHT_STRIDES"))
        named |= {"x": made["logits"], "x_stride": experts, "WIDTH": experts}
    if named["weight"] is None:
        config = plan.config("route_logits", "any", experts, tokens)
        named |= {"ROWS": min(config.rows, LOGITS_PER_STEP // named["EXPERT_BLOCK"]), "DEPTH": 0}
    else:
        config = plan.config("route", kind, experts, tokens)
        named |= {"ROWS": config.rows, "DEPTH": block_for(x.shape[1], config.depth)}
    named["sum_tiles"] = cdiv(tokens, config.rows)
    named["sums"] = plan.new((experts + 1, named["sum_tiles"]), torch.float32)
    _assign(plan, named | {"STEPS": options.top_k}, options, config)
    if "buffer" in blanks:
        made["buffer"] = gather_rows(plan, blanks["buffer"], x, made["token"])
    return made


def route_choices(plan: Plan, inputs: Any, options: Any, blanks: dict[str, Blank]) -> Made:
    """Gives slots to the caller's choices."""
    made = plan.outputs(blanks)
    named = common_arguments(options, count_rows(inputs.given_gate), options.num_experts) | made
    named |= {name: plan.dense(tensor) for name, tensor in inputs._asdict().items()}
    named |= dict.fromkeys(("WIDTH", "WEIGHT_STRIDES", "ROWS", "DEPTH"))
    named |= {"STEPS": _GIVEN_STEPS, "EXPERT_BLOCK": max(32, named["EXPERT_BLOCK"])}
    _assign(plan, named, options, _GIVEN_CHOICES)
    return made


def common_arguments(options: Any, tokens: int, experts: int) -> Named:
    """What the router's kernels take from the options, in both directions."""
    return {
        "tokens": tokens,
        "jitter": options.jitter,
        "aux_loss_weight": getattr(options, "aux_loss_weight", 0.0),
        "z_loss_weight": getattr(options, "z_loss_weight", 0.0),
        "EXPERTS": experts,
        "TOP_K": options.top_k,
        "SCORE": options.score,
        "NORMALIZE": options.normalize,
        "EXPERT_BLOCK": block_for(experts),
        "CHOICE_BLOCK": power_of_two(options.top_k),
    }


def _assign(plan: Plan, named: Named, options: Any, config: Config) -> None:
    """Makes or copies the choices, and then fills the slots and totals."""
    tokens, experts, given = named["tokens"], named["EXPERTS"], "given_expert" in named
    choices, buffer_rows = tokens * options.top_k, named["token"].size
    capacity, groups, _ = queues(options, tokens, experts)
    capacity = checks.MAX_ROWS if capacity is None else min(capacity, checks.MAX_ROWS)
    by_gate, packed = options.priority == "gate", options.layout == "packed"
    if groups == 0 or (packed and not by_gate and capacity * groups >= choices):
        groups, capacity = 1, max(capacity, choices)  # nothing is dropped, so no slot changes
    group_size, tile_size = choices // groups, config.rows * named["STEPS"]
    group_tiles, block = cdiv(group_size, tile_size), named["EXPERT_BLOCK"]
    tiles = groups * group_tiles
    named |= {
        "tallies": plan.new((experts, 2 * tiles + groups), torch.int32),
        "groups": groups,
        "group_size": group_size,
        "group_tiles": group_tiles,
        "capacity": capacity,
        "buffer_rows": buffer_rows,
        "PACKED": packed,
        "TILE": config.rows,
    }
    if tiles == 1 and not by_gate and buffer_rows <= FILL_ROWS.value and block <= 512:
        plan.triton(route_one_tile_kernel, 1, config, named)
        return

    recount = given or by_gate or (groups > 1 and group_size % tile_size != 0)
    urgency = named["given_gate" if given else "gate"]
    if not given:
        if by_gate and options.normalize:
            urgency = named["score"] = plan.new(urgency.shape, torch.float32)
        tallies = None if recount else named["tallies"]
        plan.triton(choose_kernel, named["sum_tiles"], config, named, tallies=tallies)
    if by_gate:
        named["order"] = _by_falling_value(plan, urgency, groups)
    if recount:
        plan.triton(count_kernel, tiles, Config(), named, EXPERT_BLOCK=max(32, block))
    scan_depth = _FEW_TALLIES // 2 // block if groups == 1 and tiles * block <= _FEW_TALLIES else 0
    if not scan_depth:
        # About a program per multiprocessor, each with few, long steps.
        rows = min(32, power_of_two(cdiv(experts, plan.limits.multiprocessors)))
        plan.triton(
            scan_kernel, cdiv(experts, rows), Config(), named, ROWS=rows, DEPTH=1024 // rows
        )
    programs = 1 + tiles * named["STEPS"] + cdiv(buffer_rows, FILL_ROWS.value)
    config = Config(warps=8 if config.rows > 64 else 4)
    plan.triton(assign_kernel, programs, config, named, SCAN_DEPTH=scan_depth, ALONE=False)


def _by_falling_value(plan: Plan, values: Buffer, groups: int) -> Buffer:
    size = values.size // groups
    values = values._replace(shape=(groups, size), strides=(size, 1))
    return plan.computed(
        lambda t: t.argsort(dim=1, descending=True, stable=True), values.shape, torch.int64, values
    )
