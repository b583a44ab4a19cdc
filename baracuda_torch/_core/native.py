"""Loads the native library, which defines the kernels' operators."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# Run from the project's directory after `pip install .`, Python imports these sources, while the
# library is in the installed copy.
_BESIDE = Path(__file__).parents[1] / "libbaracuda.so"
_INSTALLED = (Path(folder, "baracuda_torch", _BESIDE.name) for folder in sys.path)
_LIBRARY = next((path for path in (_BESIDE, *_INSTALLED) if os.path.exists(path)), _BESIDE)
_OLDEST_TORCH = (2, 11)
_REBUILD = (
    "Rebuild it from the project's directory with `pip install --force-reinstall --no-deps .`, "
    "or with `python setup.py build_ext --inplace` to use the package from there."
)


def _load() -> None:
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if release < _OLDEST_TORCH:
        raise ImportError(f"baracuda_torch needs PyTorch 2.11 or newer, got {torch.__version__}.")
    if not _LIBRARY.exists():
        raise ImportError(f"baracuda_torch's native library {_LIBRARY} is missing. {_REBUILD}")
    try:
        torch.ops.load_library(str(_LIBRARY))
    except OSError as error:
        raise ImportError(
            f"baracuda_torch's native library does not load under PyTorch {torch.__version__} "
            f"({error.__cause__ or error}). {_REBUILD}"
        ) from error


_load()
ops = torch.ops.baracuda
library = torch.library.Library("baracuda", "FRAGMENT")

Call = Callable[..., Any]

# Keys at which torch.func, and the older vmap behind `is_grads_batched`, meet an operator.
TRANSFORM_KEYS = ("FuncTorchDynamicLayerFrontMode", "FuncTorchBatched", "Batched")


def native_op(name: str) -> Any:
    """The native operator of this name; one that is absent means a stale build."""
    name, _, overload = name.partition(".")
    if not hasattr(ops, name):
        raise ImportError(
            f"{_LIBRARY} was built from another version of baracuda_torch: it lacks the operator "
            f"{name}. {_REBUILD}"
        )
    return getattr(getattr(ops, name), overload or "default")


def public_name(op: Any) -> str:
    """The name that errors give for an operator: ``segment_sum`` for ``_segment_sum``."""
    return (
        op.name()
        .removeprefix("baracuda::")
        .removeprefix("_")
        .removesuffix("_run")
        .removesuffix("_values")
        .partition(".")[0]
    )
