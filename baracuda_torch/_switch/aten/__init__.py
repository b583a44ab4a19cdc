"""The hook on PyTorch's operators. Their calls meet the gate, which is C++; this only sets it."""

import functools
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import torch

from ..._core import nodes
from ..._core.native import ops
from .. import report, settings, thresholds
from .gate import ORIGIN, Gate, Operator
from .recipe import CompileError

NEEDS = ("torch:_C._dispatch_dump", "torch:_C._set_deterministic_algorithms")

_DEVICES = ("cpu", "cuda")
_HAS_CUDA_KERNELS = bool(ops._build_info()[0])
# A line of the dispatcher's account of an operator: a key, whether a later kernel has replaced this
# one, and where it is from.
_KERNEL = re.compile(r"^(\w+)( \(inactive\))?: (.*?) ::", re.MULTILINE)

_borrowed_flag = ExitStack()


def follow() -> None:
    gate = _gate()
    if isinstance(gate, Gate):
        serves_all_sums = _set(gate)
    else:
        serves_all_sums = False
        if settings.enabled:
            report.note(gate)
    _borrowed_flag.close()
    if settings.deterministic and not (
        serves_all_sums or torch.are_deterministic_algorithms_enabled()
    ):
        report.note("For deterministic=True, PyTorch's own deterministic algorithms are on.")
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        _borrowed_flag.callback(_return_flag, warn_only)


def _return_flag(warn_only: bool) -> None:
    if torch.is_deterministic_algorithms_warn_only_enabled():  # Or the program has set it since.
        torch._C._set_deterministic_algorithms(False, warn_only=warn_only)


@functools.cache
def _gate() -> Gate | str:
    """The gate, or a sentence that says why there is none."""
    try:
        gate = Gate()
    except (CompileError, OSError) as error:
        problem = (
            f"The aten hook is off, since it has no gate for PyTorch {torch.__version__}: {error}"
        )
        with warnings.catch_warnings():
            warnings.simplefilter("always")  # Never an error: the program still runs.
            warnings.warn(f"baracuda_torch: {problem}", RuntimeWarning, stacklevel=1)
        return problem
    if nodes.hop is None:
        gate.define_nodes()
    report.sources.append(functools.partial(_counts, gate))
    return gate


def _set(gate: Gate) -> bool:
    """Make the gate agree with the settings. Returns whether every sum comes to our kernels."""
    gate.set_deterministic(settings.deterministic)
    if not settings.enabled:
        for operator in gate.operators:
            gate.open(operator, cpu=False, cuda=False)
        return False
    for kind in gate.kinds:
        for device in _DEVICES:
            gate.set_thresholds(kind, device, thresholds.THRESHOLDS[kind].get(device, ()))
    serves_all_sums = torch.version.cuda is None or _HAS_CUDA_KERNELS
    for operator in gate.operators:
        held = _note_held_devices(operator)
        gate.open(operator, cpu="cpu" not in held, cuda="cuda" not in held)
        serves_all_sums &= not (held and operator.sums)
    return serves_all_sums


def _counts(gate: Gate) -> Iterator[report.Line]:
    if settings.enabled:  # Another library may have come since the gate was set.
        for operator in gate.operators:
            _note_held_devices(operator)
    return gate.take_counts()


def _note_held_devices(operator: Operator) -> tuple[str, ...]:
    held = _held_devices(torch._C._dispatch_dump(operator.name), operator.is_composite)
    if held:
        report.note(f"{operator.name} is left to another library's kernel on {' and '.join(held)}.")
    return held


@functools.cache
def _held_devices(account: str, is_composite: bool) -> tuple[str, ...]:
    """Where the gate would displace another library's kernel, or pass it by."""
    kernels = _KERNEL.findall(account)
    replaced = {key for key, is_replaced, _ in kernels if is_replaced}
    foreign = {
        key
        for key, is_replaced, origin in kernels
        # PyTorch replaces some of its own kernels too, from its package `_native`.
        if not (is_replaced or ORIGIN in origin or "/torch/_native/" in origin)
    }

    def is_held(key: str) -> bool:
        if is_composite:  # PyTorch has no kernel of its own at either key.
            return bool(foreign & {f"Autograd{key}", key})
        return "BackendSelect" in foreign or key in foreign & replaced

    return tuple(device for device in _DEVICES if is_held(device.upper()))
