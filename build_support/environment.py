"""Makes .venv hold what the build and some extras need: python -m build_support.environment test

If the interpreter that runs this has PyTorch, a new .venv sees its packages and gets only the rest.
That saves gigabytes, needs no network when nothing is missing, and changes nothing outside .venv.
"""

import importlib.util
import re
import site
import subprocess
import sys
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from build_support import pytorch
from build_support.settings import BuildError, report

_VENV = Path(".venv").absolute()
_PYTHON = _VENV / "bin" / "python"
# For a machine without PyTorch: the release that the whole test suite is run on.
_TESTED_PYTORCH = "torch==2.13.0"


def main(extras: list[str]) -> None:
    if Path(sys.prefix).resolve() == _VENV.resolve():
        _install_requirements(extras)
        return
    if not _PYTHON.exists():
        _create()
    sys.exit(subprocess.run([_PYTHON, "-m", __spec__.name, *extras]).returncode)


def _create() -> None:
    inherits = pytorch.importable() is not None
    report(f"creating {_VENV}" + (f" over the packages of {sys.executable}" if inherits else ""))
    venv.create(_VENV, symlinks=True, with_pip=not (inherits and importlib.util.find_spec("pip")))
    lines = [str(_VENV.parent)]
    if inherits:
        folders = [site.getusersitepackages(), *site.getsitepackages()]
        lines += [f"import site; site.addsitedir({each!r})" for each in folders if each in sys.path]
    packages = next(_VENV.glob("lib/python*/site-packages"))
    (packages / "baracuda_torch_clone.pth").write_text("\n".join(lines) + "\n")


def _install_requirements(extras: list[str]) -> None:
    pyproject = _read_pyproject()
    _install(
        pytorch.REQUIREMENT if pytorch.importable() else _TESTED_PYTORCH,
        *pyproject["build-system"]["requires"],
        *_requirements_of(extras, pyproject["project"]),
    )


def _read_pyproject() -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        _install("tomli")
        import tomli as tomllib
    return tomllib.loads(Path("pyproject.toml").read_text())


def _requirements_of(extras: list[str], project: dict[str, Any]) -> Iterator[str]:
    for extra in extras:
        for requirement in project["optional-dependencies"][extra]:
            if others := re.fullmatch(rf"{project['name']}\[(.*)\]", requirement):
                yield from _requirements_of(others[1].split(","), project)
            else:
                yield requirement


def _install(*requirements: str) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", *requirements]
    # A silent first try, so that an environment that is complete says nothing and stays offline.
    already_there = subprocess.run([*pip, "--no-index"], capture_output=True).returncode == 0
    if not already_there and subprocess.run(pip).returncode:
        raise BuildError(f"pip could not install into {_VENV}; delete that folder to start afresh")
    importlib.invalidate_caches()


if __name__ == "__main__":
    main(sys.argv[1:])
