"""The benchmark's machinery. Nothing here depends on how long anything takes."""

import csv
import json
import sys
from types import SimpleNamespace

import pytest
import torch

from bench.audit import command as audit
from bench.audit import cubin
from bench.audit.trace import Trace
from bench.cases import parse_case
from bench.timing.timer import Timing
from bench.tuning import sweep
from switch_kernels.kernels import tuning
from tests.support.emulator import emulated_gpu
from tests.support.processes import CHECK_GLOO_EXIT, run

CPU = torch.device("cpu")


def test_the_audits_counts_grow_linearly_and_include_aten():
    script = """
import dataclasses, json
from bench.cases import CASES
from bench.peers.own import Kernels
from bench.audit.trace import trace_step

class Wasteful(Kernels):
    def combine(self, expert_out, gate, plan):
        return super().combine(expert_out, gate, plan).clone()

def counts(trace):
    programs = sum(launch.programs for launch in trace.launches)
    return len(trace.launches), trace.passes, trace.other_bytes, trace.allocated_bytes, programs

def longer(case):
    return dataclasses.replace(case, tokens=10 * case.tokens)

cases = [CASES["base-8"], CASES["many-experts"]]
traces = [trace_step(c) for case in cases for c in (case, longer(case))]
print(json.dumps([counts(t) for t in (*traces, trace_step(cases[0], Wasteful))]))
"""
    base, longer_base, many, longer_many, wasteful = json.loads(
        run(sys.executable, "-c", script).splitlines()[-1]
    )
    assert base[:2] == [9, 11.5]
    assert wasteful[:2] == [10, 13.5]
    for short, long in ((base, longer_base), (many, longer_many)):
        assert long[:2] == short[:2]
        assert all(after <= 10 * before for before, after in zip(short[2:], long[2:], strict=True))


def test_the_audit_finds_each_kind_of_fault():
    case, clean = parse_case("1024,64,8,1.0"), cubin.Facts("k", 32, 0, [4, 16], [16], "")
    assert not audit.step_faults(Trace(case, [None] * 10, passes=11))
    assert len(audit.step_faults(Trace(case, [None] * 11, passes=11.1))) == 2
    assert not audit.kernel_faults("", clean, True)
    for fault in ({"spill_bytes": 8}, {"loads": [4, 8]}, {"loads": [2, 16]}):
        assert audit.kernel_faults("", clean._replace(**fault), True)


def test_the_sweep_climbs_and_writes_the_table_that_the_package_reads(tmp_path, monkeypatch):
    sweep.write_table(tmp_path / "same.csv")
    assert (tmp_path / "same.csv").read_text() == tuning.TABLE_PATH.read_text()
    monkeypatch.setattr(tuning, "table", dict(tuning.table))
    rule = next(iter(tuning.table))

    def pretend(calls, mode):
        config = tuning.config(rule.kernel, False, 32, 32)
        return Timing(1 + abs(config.depth - 64) + abs(config.warps - 8), 0)

    with emulated_gpu():
        sweep.tune(rule, SimpleNamespace(device=CPU, modes=["eager"], time=pretend), width=32)
    tuning.config.cache_clear()
    sweep.write_table(tmp_path / "new.csv")
    first = next(csv.DictReader((tmp_path / "new.csv").read_text().splitlines()))
    assert (first["depth"], first["warps"]) == ("64", "8")


@pytest.mark.slow
def test_ranks_without_a_capacity_send_only_real_rows():
    command = (sys.executable, "-m", "bench", "traffic", "--case", "256,64,4,2.0")
    printed = run(*command, **CHECK_GLOO_EXIT)
    rows = [
        [cell.strip() for cell in line.split("|")] for line in printed.splitlines() if "|" in line
    ][2:]
    assert [int(row[3]) for row in rows[:2]] == [4 * 256 * 64 * 2 + 8] * 2
    assert [int(row[3]) - int(row[4]) for row in rows[2:]] == [8, 8]  # two int32 counts
