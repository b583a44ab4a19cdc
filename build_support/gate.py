"""Compiles the switch's gate for the PyTorch that is here, by the recipe that the package ships."""

import runpy
import shutil
from pathlib import Path

from build_support import pytorch
from build_support.settings import BUILD_DIR, report

SOURCES = Path("csrc/gate")
_RECIPE = "baracuda_torch/_switch/aten/recipe.py"


def add_gate(package: Path, with_sources: bool) -> None:
    """Puts the gate into the package's folder, and its sources for other builds of PyTorch."""
    recipe = runpy.run_path(_RECIPE)
    if with_sources:
        shutil.copytree(SOURCES, package / "gate", dirs_exist_ok=True)
    try:
        gate = recipe["compiled"](pytorch.find(), SOURCES, BUILD_DIR / "gate")
    except recipe["CompileError"] as error:  # The operators need no gate, nor C++20.
        report(f"built no gate, so enable() will try again: {error}")
        return
    if not (package / gate.name).exists():  # Overwriting would crash a process that has loaded it.
        shutil.copy(gate, package)
