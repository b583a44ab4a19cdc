"""What ``Segments`` and ``Graph`` share, as objects that keep tensors and are saved in files."""

import traceback
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._errors import invalid


def usable_in_training() -> AbstractContextManager[Any]:
    """Backward cannot save tensors made in inference mode, as by a validation pass's cache."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return nullcontext()
    return torch.inference_mode(False)


def check_format_version(name: str, state: dict[str, Any], readable: int) -> None:
    if (version := state.get("version")) != readable:
        raise invalid(name, f"this release reads format version {readable}", f"version {version}")


def in_legacy_load() -> bool:
    """PyTorch's file format from before 1.6 fills in tensors only after their owners are built."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in traceback.walk_stack(None))


def is_loaded(x: Tensor) -> bool:
    """Whether a tensor in the state of an object being unpickled has values to check."""
    return type(x) is Tensor and not x.is_meta and not in_legacy_load()
