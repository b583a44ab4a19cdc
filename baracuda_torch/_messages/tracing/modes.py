"""PyTorch's modes around a trace: those that are part of its meaning, and those it hides from."""

import logging
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes

from ..._core.torch_private import transforms_active

# A fake mode saves and restores a flag that all threads share. Two at once could leave it set.
_one_at_a_time = threading.RLock()


def surroundings(device: torch.device) -> Hashable:
    """The settings of this thread that decide what a trace holds."""
    casts = torch._C._is_any_autocast_enabled() and (
        torch.amp.is_autocast_available(device.type)
        and torch.is_autocast_enabled(device.type)
        and torch.get_autocast_dtype(device.type)
    )
    modes = torch._C._len_torch_function_stack() and [
        mode.device
        for mode in torch.overrides._get_current_function_mode_stack()
        if type(mode) is DeviceContext
    ]
    defaults = modes[-1] if modes else None, torch.get_default_dtype()
    return device, torch.is_grad_enabled(), transforms_active(), casts, defaults


def is_faking() -> bool:
    """Whether this thread's tensors are fake, as they are under ``torch.compile`` and export."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def _only_default_devices() -> Iterator[None]:
    """Without any other torch function mode."""
    pop, push = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
    modes = [pop() for _ in range(torch._C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if type(mode) is DeviceContext]
    for mode in kept:
        push(mode)
    try:
        yield
    finally:
        for _ in kept:
            pop()
        for mode in modes:
            push(mode)


@contextmanager
def apart_from_the_program() -> Iterator[None]:
    """Hide fake tensors from the program's modes and transforms, and their errors from its log."""
    logger = logging.getLogger(FakeTensorMode.__module__)

    def drop(record: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    records = torch.is_grad_enabled()
    try:
        with (
            _one_at_a_time,
            _only_default_devices(),
            _disable_current_modes(),
            torch._C._DisableFuncTorch(),
            torch.inference_mode(False),  # Fake tensors made in it would not count their writes.
            torch.set_grad_enabled(records),
        ):
            yield
    finally:
        logger.removeFilter(drop)
