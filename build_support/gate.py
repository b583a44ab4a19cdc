"""Compiles the switch's gate, by the recipe that the package ships."""

import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

from build_support import published, pytorch
from build_support.settings import BUILD_DIR, report, switch

SOURCES = Path("csrc/gate")
_RECIPE = Path(__file__).parents[1] / "baracuda_torch/_switch/aten/recipe.py"
recipe = SimpleNamespace(**runpy.run_path(str(_RECIPE)))


def wanted_for() -> list[Path]:
    """The folder of each PyTorch that the package is to hold a gate for."""
    if switch("BARACUDA_ALL_GATES"):
        return [published.fetch(release) for release in published.SUPPORTED]
    return [torch] if (torch := pytorch.find()) else []


def add_gates(package: Path, with_sources: bool) -> None:
    """Puts the gates into the package's folder, and their sources for any other PyTorch."""
    if with_sources:
        shutil.copytree(SOURCES, package / "gate", dirs_exist_ok=True)
    for torch in wanted_for():
        try:
            gate = recipe.compiled(torch, SOURCES, BUILD_DIR / "gate")
        except recipe.CompileError as error:  # The operators need no gate, nor C++20.
            report(f"built no gate for {torch}, so enable() will try again: {error}")
            continue
        # Overwriting would crash a process that has loaded it.
        if not (package / gate.name).exists():
            shutil.copy(gate, package)
