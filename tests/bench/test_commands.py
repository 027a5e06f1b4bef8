"""The commands that count the bytes between ranks and time the host."""

import json
import sys

import pytest

from bench import ROOT
from bench.__main__ import main
from tests.support.processes import CHECK_GLOO_EXIT, run


@pytest.mark.slow
def test_ranks_without_a_capacity_send_only_real_rows():
    command = (sys.executable, "-m", "bench", "traffic", "--case", "256,64,4,2.0")
    printed = run(*command, **CHECK_GLOO_EXIT)
    rows = [
        [cell.strip() for cell in line.split("|")] for line in printed.splitlines() if "|" in line
    ][2:]
    agreement = 8 * (9 + 2)  # the settings and two counts, in float64
    # With a factor that exchange carries the token count, so two int32 counts follow it.
    assert [int(row[3]) for row in rows[:2]] == [4 * 256 * 64 * 2 + agreement + 8] * 2
    assert [int(row[3]) - int(row[4]) for row in rows[2:]] == [agreement] * 2


@pytest.mark.slow
def test_the_host_is_timed_in_turns_with_another_checkout(tmp_path):
    assert main(["host", "--rounds", "1", "--against", str(ROOT), "--out", f"{tmp_path}/a"]) == 0
    rows = json.loads((tmp_path / "a").read_text())["rows"]
    assert [len(row) for row in rows] == [3] * 5 and rows[1][0] == "layer step"
