"""Where the time of one call goes, on the host and on the device."""

import cProfile
import pstats
from collections.abc import Iterable
from pathlib import Path

import torch
from torch.autograd import DeviceType

from .timing import Call

TOP = 12
NAME_WIDTH = 110


def top_items(call: Call) -> str:
    """Python's functions, PyTorch's operators and the kernels, each by its own time."""
    # A GPU's backward pass would otherwise run in a thread that cProfile does not see.
    with torch.autograd.set_multithreading_enabled(False), cProfile.Profile() as python:
        call()
    functions = [
        (own_s * 1e3, calls, f"{name} {Path(file).name}:{line}" if line else name)
        for (file, line, name), (_, calls, own_s, *_) in pstats.Stats(python).stats.items()
    ]
    _wait()
    with torch.profiler.profile() as profiler:
        call()
        _wait()
    events = profiler.key_averages()
    host = [e for e in events if e.device_type == DeviceType.CPU]
    device = [e for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
    return "\n".join(
        [
            *_top("Python", functions),
            *_top("host", [(e.self_cpu_time_total / 1e3, e.count, e.key) for e in host]),
            *_top("device", [(e.self_device_time_total / 1e3, e.count, e.key) for e in device]),
        ]
    )


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _top(title: str, items: list[tuple[float, int, str]]) -> Iterable[str]:
    if items:
        total_ms, total_calls = sum(x[0] for x in items), sum(x[1] for x in items)
        yield f"  {title}: {total_ms:.2f} ms in {total_calls} calls"
    for ms, calls, name in sorted(items, reverse=True)[:TOP]:
        yield f"  {ms:9.3f} {calls:5} {name[:NAME_WIDTH]}"
