"""Finds or compiles the gate, whose sources are in csrc/gate/, and calls it."""

import ctypes
import itertools
import os
import struct
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from ..._core import native, nodes
from ..report import Line
from ..thresholds import Least
from . import recipe

_PACKAGE = Path(__file__).parents[2]
_SHIPPED_SOURCES = _PACKAGE / "gate"
SOURCES = _SHIPPED_SOURCES if _SHIPPED_SOURCES.exists() else _PACKAGE.parent / "csrc" / "gate"
# Where the package's build puts it: beside the kernels' library.
PREBUILT = native._LIBRARY.parent

# What PyTorch's dispatcher gives as the origin of the gate's kernels.
ORIGIN = "baracuda_gate"


class Operator(NamedTuple):
    """One overload of one of PyTorch's operators, and the gate's number for it."""

    number: int
    name: str
    sums: bool
    is_composite: bool


class Gate:
    """The loaded library. It does nothing until an operator is opened."""

    def __init__(self) -> None:
        # Its calls keep the GIL, so no other Python thread registers a kernel meanwhile.
        self._library = library = _load()
        for function in (library.gate_kind, library.gate_operator, library.gate_take_counts):
            function.restype = ctypes.c_char_p
        for function in (library.gate_sums, library.gate_is_composite, library.gate_set_thresholds):
            function.restype = ctypes.c_bool
        self.kinds = _names(library.gate_kind)
        self.operators = [
            Operator(number, name, library.gate_sums(number), library.gate_is_composite(number))
            for number, name in enumerate(_names(library.gate_operator))
        ]

    def open(self, operator: Operator, *, cpu: bool, cuda: bool) -> None:
        self._library.gate_open(operator.number, cpu, cuda)

    def define_nodes(self) -> None:
        """Only once in a process."""
        self._library.gate_define_nodes()
        nodes.find()

    def set_deterministic(self, on: bool) -> None:
        self._library.gate_set_deterministic(on)

    def set_thresholds(self, kind: str, device: str, ways: Sequence[Least]) -> None:
        numbers = struct.pack(f"{3 * len(ways)}d", *itertools.chain(*ways))
        number, cuda = self.kinds.index(kind), device == "cuda"
        if not self._library.gate_set_thresholds(number, cuda, numbers, len(ways)):
            raise ValueError(f"the gate has no room for {len(ways)} thresholds of {kind!r}")

    def take_counts(self) -> Iterator[Line]:
        """The calls since the last time."""
        for line in self._library.gate_take_counts().decode().splitlines():
            name, reason, calls = line.removeprefix("aten::").split("\t")
            yield Line(
                name.partition(".")[0], "declined" if reason else "routed", reason, int(calls)
            )


def _names(name_of: Callable[[int], bytes | None]) -> list[str]:
    names = map(name_of, itertools.count())
    return [name.decode() for name in iter(names.__next__, None) if name]


def _load() -> ctypes.PyDLL:
    pytorch = Path(torch.__file__).parent
    prebuilt = PREBUILT / recipe.file_name(pytorch, SOURCES)
    with suppress(OSError):  # There is none for this PyTorch, or it needs a newer system.
        return ctypes.PyDLL(str(prebuilt))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    try:
        return ctypes.PyDLL(str(recipe.compiled(pytorch, SOURCES, cache / "baracuda_torch")))
    except OSError:  # The cache is read-only, or was filled on a system with other C++ libraries.
        with tempfile.TemporaryDirectory() as folder:
            return ctypes.PyDLL(str(recipe.compiled(pytorch, SOURCES, Path(folder))))
