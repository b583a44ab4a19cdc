"""Asks NVIDIA's driver about this machine, since PyTorch may be a CPU-only build."""

import ctypes


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver knows, or None without a driver."""
    code = ctypes.c_int()
    if (driver := _load()) is None or driver.cuDriverGetVersion(ctypes.byref(code)):
        return None
    return divmod(code.value // 10, 100)


def capabilities() -> list[int]:
    """One for each card: 90 for compute capability 9.0."""
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver = _load()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    cards = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        cards.append(10 * major.value + minor.value)
    return cards


def _load() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
