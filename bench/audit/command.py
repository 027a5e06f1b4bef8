"""Counts passes, launches and FLOPs, and reads the kernels compiled for an H100. Needs no GPU."""

import argparse
import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import switch_kernels as sk
from bench.audit import cubin
from bench.audit.trace import Trace, trace_step
from bench.cases import CASES, PRECISIONS, Case, parse_case
from bench.data import draw_choices
from bench.environment import environment
from bench.peers.own import Jittered, Kernels
from bench.results import write_json
from bench.tables import table
from switch_kernels.runtime import backend

MAX_LAUNCHES = 10
Record = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cases", nargs="+", type=parse_case, default=[*CASES.values()][:8])
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=["bf16"])
    parser.add_argument("--out", type=Path, default=Path("results/audit.json"))


def step_faults(trace: Trace) -> list[str]:
    """Where the headline step, bf16 with up to 128 experts, exceeds its budget."""
    case, faults = trace.case, []
    if case.precision == "bf16" and case.experts <= 128:
        # C is at least 1, so a tiny batch can have more slots than its factor asks for.
        budget = 9 + 2 * max(case.capacity_factor or 1, case.buffer_rows / case.tokens)
        if trace.passes > budget + 1e-9:
            faults.append(f"{case.label}: {trace.passes:.2f} passes, over {budget:.2f}")
        if len(trace.launches) > MAX_LAUNCHES:
            faults.append(f"{case.label}: {len(trace.launches)} launches, over {MAX_LAUNCHES}")
    return faults


def kernel_faults(where: str, facts: cubin.Facts, aligned_rows: bool) -> list[str]:
    """A spill, or narrow loads in a kernel whose rows are 16-byte aligned."""
    faults = [f"spills {facts.spill_bytes} bytes"] if facts.spill_bytes else []
    if aligned_rows and (16 not in facts.loads or 2 in facts.loads):
        faults.append(f"loads of {facts.loads} bytes")
    return [f"{where}: {facts.name}: {fault}" for fault in faults]


def _kernel_record(where: str, facts: cubin.Facts, shared: int, programs: int | None) -> Record:
    return {
        "case": where,
        "kernel": facts.name,
        "programs": programs,
        "registers": facts.registers,
        "spill bytes": facts.spill_bytes,
        "shared KB": round(shared / 1024, 1),
        "widest load": max(facts.loads),
        "widest store": max(facts.stores),
        "tensor cores": facts.tensor_cores,
    }


def _expert_flops(case: Case) -> Record:
    """Forward and backward, on drawn choices. The experts' matmuls end at the last offset."""
    assert case.d_ff is not None
    per_row = (12 if case.training else 4) * case.width * case.d_ff / 1e9
    record: Record = {
        "case": case.name,
        "padded GFLOP": round(per_row * case.experts * case.capacity, 2),
    }
    for name in ("balanced", "skewed"):
        torch.manual_seed(0)
        choices = draw_choices(
            dataclasses.replace(case, skewed=name == "skewed"), torch.device("cpu")
        )
        logits = torch.nn.functional.one_hot(choices[:, 0], case.experts).float()
        routing = sk.route_logits(logits, capacity_factor=case.capacity_factor, layout="packed")
        rows = int(routing.offsets[-1])
        record[f"packed GFLOP, {name}"] = round(per_row * rows, 2)
        record[f"padded / packed, {name}"] = round(case.experts * case.capacity / rows, 2)
    return record


def audit(shapes: list[Case], precisions: list[str]) -> tuple[dict[str, list[Record]], list[str]]:
    """The tables, and the faults."""
    steps, kernels, faults = [], [], []
    runs = [
        (dataclasses.replace(shape, name=shape.name + suffix, precision=precision), contender)
        for precision in precisions
        for suffix, contender in (("", Kernels), (" with jitter", Jittered))
        for shape in shapes
        if shape.training or contender is Kernels
    ]
    for case, contender in tqdm(runs, unit="case"):
        trace = trace_step(case, contender)
        faults += step_faults(trace)
        steps.append(
            {
                "case": case.label,
                "launches": len(trace.launches),
                "of them ATen's": sum(launch.name.startswith("aten") for launch in trace.launches),
                "passes": round(trace.passes, 2),
                "MB per pass": round(2e-6 * case.tokens * case.width, 2),
                "other MB": round(trace.other_bytes / 1e6, 2),
                "allocated MB": round(trace.allocated_bytes / 1e6, 2),
            }
        )
        for launch, moves in zip(trace.launches, trace.moves_activations, strict=True):
            if launch.cubin:
                facts = cubin.read(launch.cubin)
                aligned = moves and case.width % 8 == case.experts % 8 == 0
                faults += kernel_faults(case.label, facts, aligned)
                kernels.append(
                    _kernel_record(case.label, facts, launch.metadata.shared, launch.programs)
                )
    built = cubin.read_file(Path(str(backend.extension().__file__)), "-arch", "sm_90")
    if not built:
        faults.append("the extension was not built for sm_90")
    for facts in built:
        faults += kernel_faults("extension", facts, not re.search(r", 1>$", facts.name))
        kernels.append(_kernel_record("extension", facts, 0, None))
    flops = [_expert_flops(case) for case in shapes if case.d_ff]
    return {"kernels": kernels, "routing step": steps, "experts": flops}, faults


def main(args: argparse.Namespace) -> int:
    tables, faults = audit(args.cases, args.precisions)
    for title, records in tables.items():
        if records:
            print(f"\n{title}\n{table(list(records[0]), [list(r.values()) for r in records])}")
    print("", *faults, f"{len(faults)} faults. These are counts for sm_90, not timings.", sep="\n")
    write_json(
        args.out, {"environment": environment(torch.device("cpu")), **tables, "faults": faults}
    )
    return int(bool(faults))
