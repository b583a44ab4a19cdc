"""The switch: ``enable()`` sends PyTorch's own calls to this package's kernels.

Three hooks do that, each in the package of its name: ``aten`` for PyTorch's operators, ``pyg`` for
PyTorch Geometric's layers and ``inductor`` for ``torch.compile``. Each lists the private names that
it ``NEEDS``, and has a ``follow()`` that makes it agree with ``settings``. Other threads may be
inside a hook at that moment. None is loaded before the switch is first turned on.
"""

import importlib
import pkgutil
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

from .._core.after_import import after_import
from .._core.native import ops
from . import compiled_operators, report, settings  # noqa: F401
from .report import RoutingReport

# Each hook, with the module that it acts on and so waits for.
_HOOKS = {"aten": "torch", "pyg": "torch_geometric", "inductor": "torch._inductor.compile_fx"}

_followers: dict[str, Callable[[], None]] = {}
_awaited: set[str] = set()
# No lock is held during an import, and no two at once: a hook may itself wait for a compilation.
_lock = threading.Lock()
_hook_locks = {name: threading.RLock() for name in _HOOKS}


class _Restores(AbstractContextManager[None]):
    """A setting that is already made. As a context manager, it is taken back at the end."""

    def __init__(self, restore: Callable[[], object]) -> None:
        self._restore = restore

    def __exit__(self, *error: object) -> None:
        self._restore()


def enable(*, deterministic: bool | None = None) -> AbstractContextManager[None]:
    """From now on, in the whole process, run PyTorch's own calls on our kernels where ours win.

    That covers sorts, selections, gathers and scatter-adds, forward and backward, eager and
    compiled, and it fuses the message passing of PyTorch Geometric's layers. A program means what
    it meant: a call that we cannot serve exactly stays with PyTorch. Calling it twice is harmless.

    Args:
        deterministic: True makes every float scatter-add repeat bit for bit, whatever its size.
            ``torch.use_deterministic_algorithms(True)`` has the same effect on the switch.
            None keeps the setting if the switch is on, and is otherwise False.

    Returns:
        A context manager that restores the earlier state. Keep ``backward()`` inside it.

    Example:
        >>> with enable():
        ...     is_enabled()
        True
    """
    return _Restores(partial(_switch, *_switch(True, deterministic)))


def disable() -> None:
    """Turn the switch off: PyTorch and PyTorch Geometric run their own code again."""
    _switch(False, False)


def is_enabled() -> bool:
    """Whether the switch is on."""
    return settings.enabled


def routing_report() -> RoutingReport:
    """The calls routed, fused and declined since the switch last went from off to on.

    ``str()`` of it is a table, by PyTorch operator and with the reasons for declining. Its
    integers ``routed``, ``fused`` and ``declined`` are the totals.
    """
    return report.snapshot()


def strict_ids(mode: bool = True) -> AbstractContextManager[None]:
    """Make this package's operators refuse an id out of range, as PyTorch's do, and not skip it.

    That is an error on the CPU, and a device assert on a GPU, with no wait. The setting holds for
    the whole process, and the result is a context manager that restores it.
    """
    return _Restores(partial(ops._set_strict_ids, ops._set_strict_ids(bool(mode))))


def _switch(enabled: bool, deterministic: bool | None) -> tuple[bool, bool]:
    """Set the state, and return the earlier one."""
    with _lock:
        earlier = settings.enabled, settings.deterministic
        if enabled and not settings.enabled:
            report.clear()
        settings.enabled = enabled
        if deterministic is not None:
            settings.deterministic = bool(deterministic)
        if (settings.enabled, settings.deterministic) == earlier:
            return earlier
        to_load = [x for x in _HOOKS if enabled and x not in _followers and x not in _awaited]
        _awaited.update(to_load)
    for name, follow in list(_followers.items()):
        with _hook_locks[name]:
            follow()
    for name in to_load:
        after_import(_HOOKS[name], partial(_load, name))
    return earlier


def _load(name: str) -> None:
    _awaited.discard(name)
    if not settings.enabled:
        return
    with report.noting_missing_names(name):
        hook = importlib.import_module(f".{name}", __package__)
        for path in hook.NEEDS:
            pkgutil.resolve_name(path)
        _followers[name] = hook.follow
        with _hook_locks[name]:
            hook.follow()
