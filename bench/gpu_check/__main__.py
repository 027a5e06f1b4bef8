"""Builds, tests, sanitizes and benchmarks in under seven minutes. Installs nothing."""

import argparse
import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from bench import PEERS, ROOT, tables
from bench.gpu_check import summary
from bench.gpu_check.running import Verdict, run_rounds
from bench.gpu_check.stages import capabilities, rounds
from bench.results import Results

CARRY, SITE = ROOT / "build" / "carry", ROOT / "build" / "site"


def unpack() -> None:
    """Puts what `make carry` packed where the stages find it."""
    for archive in CARRY.glob("peers.tar.gz"):
        shutil.unpack_archive(archive, PEERS)
    for wheel in CARRY.glob("*.whl"):
        shutil.unpack_archive(wheel, SITE, "zip")
    paths = [ROOT, *([SITE] if SITE.exists() else []), os.getenv("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)


def keep_bytecode() -> None:
    """Without bytecode, each process would compile the source of every package that it imports."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    torch = importlib.util.find_spec("torch")
    if torch and torch.cached and not Path(torch.cached).exists():  # its folder may be read-only
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(ROOT / "build" / "bytecode"))


def main() -> int:
    names = [name for each in rounds(ROOT, [], []) for name in each.stages]
    parser = argparse.ArgumentParser("python -m bench.gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--seconds", type=float, default=410, help="for all the stages together")
    parser.add_argument("--bench", type=shlex.split, default=[], help="the bench stage's options")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(names):
        parser.error(f"unknown stages: {', '.join(unknown)}")
    unpack()
    keep_bytecode()
    verdicts: list[Verdict] = []
    with tempfile.TemporaryDirectory() as temporary:
        folder, chosen = Path(temporary), []
        for each in rounds(folder, capabilities(), args.bench):
            if stages := {n: s for n, s in each.stages.items() if n in (args.stages or names)}:
                chosen.append(each._replace(stages=stages))
        for verdict in run_rounds(chosen, folder, args.seconds):
            verdicts.append(verdict)
            summary.write(verdicts, folder, args.out)
            if (timings := folder / f"{verdict.stage}.json").exists():
                print(tables.full_report(Results.load(timings)))
            print(f"{verdict.stage}: {verdict.outcome} in {verdict.seconds} s", flush=True)
        print(f"\n{summary.overview(verdicts, folder)}")
    print(f"\nWrote {args.out / summary.SUMMARY} and {args.out / summary.ARCHIVE}")
    return int(any(verdict.outcome != "passed" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
