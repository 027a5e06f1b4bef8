"""`python -m bench [command]`. Without a command it is `compare`."""

import argparse
import sys

from bench import report
from bench.audit import command as audit
from bench.timing import compare, host, traffic
from bench.tuning import sweep

COMMANDS = {
    "compare": compare,
    "audit": audit,
    "host": host,
    "traffic": traffic,
    "sweep": sweep,
    "report": report,
}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    named = argv and argv[0] in (*COMMANDS, "-h", "--help")
    args = parser.parse_args(argv if named else ["compare", *argv])
    return COMMANDS[args.command].main(args)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
