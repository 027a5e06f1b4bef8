"""The sweep's search, with made-up times and faults."""

from collections import defaultdict

from bench.tuning import sweep
from bench.tuning.rules import typical
from switch_kernels.runtime import tuning


def test_it_climbs_past_faulty_configs_and_writes_what_the_package_reads(tmp_path):
    path = tuning.table_path((9, 0))
    table = tuning.Table(path)
    sweep.write_table(table, tmp_path / "same.csv")
    assert (tmp_path / "same.csv").read_text() == path.read_text()

    rule = next(iter(table.configs))
    table.configs[rule] = tuning.Config(rows=32, depth=256, warps=2, stages=3)

    def compile_all(jobs):
        for _, trial in jobs:
            racy = rule in trial and trial[rule].depth < 64
            yield defaultdict(list, {rule: ["race"] if racy else []})

    def time_all(workload, trials):
        return [{rule: trial[rule].depth / trial[rule].warps} for trial in trials]

    search = sweep.Sweep(table, [typical(rule)], compile_all, time_all)
    for _ in range(6):
        search.round()
    sweep.write_table(table, tmp_path / "new.csv")
    best = tuning.Table(tmp_path / "new.csv").configs[rule]
    assert (best.depth, best.warps) == (64, 8)
