"""The package's exception types."""

import re

import torch


class BaracudaError(RuntimeError):
    """Base class of the errors below."""


class InvalidProblemError(BaracudaError):
    """The arguments contradict each other or the operator's rules."""


class UnsupportedError(BaracudaError):
    """The request is well formed, but no kernel serves its dtype, device or preference."""


class WorkspaceTooSmallError(BaracudaError):
    """A plan was given ``got`` bytes of workspace and needs ``needed``."""

    def __init__(self, needed: int, got: int, op: str = "plan") -> None:
        super().__init__(needed, got, op)  # Pickling rebuilds the error from these.
        self.needed = needed
        self.got = got

    def __str__(self) -> str:
        needed, got, op = self.args
        return f"baracuda.{op}: the workspace must hold {needed} bytes, got {got}"


def invalid(op: str, rule: str, value: object) -> InvalidProblemError:
    """An error in the same words as those of the native library."""
    return InvalidProblemError(f"baracuda.{op}: {rule}, got {value}")


def unsupported(op: str, rule: str, value: object) -> UnsupportedError:
    """As :func:`invalid`, for a sound request that no kernel serves."""
    return UnsupportedError(f"baracuda.{op}: unsupported: {rule}, got {value}")


def blame(op: str, error: RuntimeError) -> None:
    """Have an error from one of the operators that ``op`` is made of name ``op`` instead."""
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (re.sub(r"^baracuda\.[\w.]+:", f"baracuda.{op}:", error.args[0]),)


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Give a native error the type that batch-size finders catch. Only its words cross the ABI."""
    if type(error) is RuntimeError and ": CUDA out of memory" in str(error):
        raise torch.OutOfMemoryError(str(error)) from None
