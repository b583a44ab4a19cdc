"""Races every operator against its fastest PyTorch peer and against the memory floor."""

import sys

from . import runner, table


def main() -> int:
    parser = runner.make_parser("benchmarks", __doc__, budget_ms=30)
    parser.add_argument("--rows", choices=["cuda", "cpu"], help="whose rows; default: the device's")
    results = runner.run(table.entries, parser.parse_args(), compiled_groups=table.COMPILED_GROUPS)
    missed = [f"{result.group} {result.row}" for result in results if result.met is False]
    if missed:
        print("missed:", ", ".join(missed))
    return runner.conclude(results)


if __name__ == "__main__":
    sys.exit(main())
