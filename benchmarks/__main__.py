"""Races every operator against its fastest PyTorch peer and against the memory floor."""

import sys

from .harness import families, runner


def main() -> int:
    parser = runner.make_parser("benchmarks", __doc__, budget_ms=30)
    parser.add_argument("--rows", choices=["cuda", "cpu"], help="whose inputs, if not --device's")
    families.add_option(parser)
    options = parser.parse_args()
    options.rows = options.rows or options.device
    return runner.run(families.entries, options, families.compiled_groups(options))


if __name__ == "__main__":
    sys.exit(main())
