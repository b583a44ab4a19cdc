"""Finds the families of benchmarks. Each is a file `bench_<family>.py` that defines:

- `entries(options)`, which yields its races. A group's name belongs to one family only.
- `TABLES`, which says how the docs show them.
- `COMPILED_GROUPS`, if any of its groups use torch.compile.
"""

import argparse
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .race import Entry

NAMES = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parents[1].glob("bench_*.py")
)


def load(name: str) -> ModuleType:
    return import_module(f"..bench_{name}", __package__)


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--family", action="append", choices=NAMES, help="only this family; may be repeated"
    )


def chosen(options: argparse.Namespace) -> list[ModuleType]:
    return [load(name) for name in options.family or NAMES]


def entries(options: argparse.Namespace) -> Iterator[Entry]:
    for family in chosen(options):
        yield from family.entries(options)


def compiled_groups(options: argparse.Namespace) -> tuple[str, ...]:
    families = chosen(options)
    return tuple(group for family in families for group in getattr(family, "COMPILED_GROUPS", ()))
