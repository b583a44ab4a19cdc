"""Setuptools' build backend, asking for large build requirements only where they are missing."""

from typing import Any

import setuptools
from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from build_support import cuda, pytorch, settings

# Without build isolation nothing enforces pyproject.toml, and an old release fails obscurely.
if int(setuptools.__version__.split(".")[0]) < 77:
    raise settings.BuildError(
        f"the build needs setuptools 77 or newer, got {setuptools.__version__}: "
        "pip install --upgrade setuptools"
    )


def _missing_requirements() -> list[str]:
    missing = []
    if not pytorch.find():
        settings.report("found no PyTorch, so the build will download one for its headers")
        missing.append(pytorch.REQUIREMENT)
    if settings.wants_cuda() and not cuda.find():
        cuda.require_fetchable()  # before anything is downloaded
        missing.append("pip")
    return missing


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _missing_requirements()


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _missing_requirements()
