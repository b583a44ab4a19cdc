"""Chooses the GPU architectures to compile for."""

import ctypes
import os
import re
from typing import NamedTuple

from build_support.settings import BuildError, report

OLDEST = 75
# Beside numbers, TORCH_CUDA_ARCH_LIST takes these names, in any case.
NAMED = {
    "all": "7.5 8.0 8.9 9.0 10.0 12.0+PTX",
    "common": "7.5 8.0 8.9 9.0 10.0 12.0+PTX",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
}


class Architecture(NamedTuple):
    capability: int  # 90 for compute capability 9.0
    suffix: str = ""  # the "a" of 9.0a
    ptx: bool = False

    def __str__(self) -> str:
        major, minor = divmod(self.capability, 10)
        return f"{major}.{minor}{self.suffix}{'+PTX' if self.ptx else ''}"

    @property
    def nvcc_flag(self) -> str:
        name = f"{self.capability}{self.suffix}"
        code = f"[sm_{name},compute_{name}]" if self.ptx else f"sm_{name}"
        return f"-gencode=arch=compute_{name},code={code}"


def parse(text: str) -> list[Architecture]:
    """Reads a list in the form of TORCH_CUDA_ARCH_LIST."""
    parsed = []
    for word in re.findall(r"[^\s;,]+", text):
        name = word.lower().removesuffix("+ptx")
        if name in NAMED:
            parsed += parse(NAMED[name])
        elif found := re.fullmatch(r"(\d+)\.(\d)([af]?)", name):
            parsed.append(Architecture(int(found[1] + found[2]), found[3], name != word.lower()))
        else:
            raise BuildError(
                "TORCH_CUDA_ARCH_LIST takes entries such as 8.0, 9.0+PTX or one of "
                f"{', '.join(NAMED)}; got {word!r}"
            )
    return parsed


def local() -> list[Architecture]:
    """The cards of this machine, from the driver, since PyTorch may be a CPU-only build."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    cards = []
    for device in range(count.value):
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        cards.append(Architecture(10 * major.value + minor.value))
    return cards


def choose(known_to_nvcc: set[int]) -> list[Architecture]:
    """TORCH_CUDA_ARCH_LIST if it is set, else this machine's cards, else all that we support."""
    wanted = parse(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or local() or parse("all")
    chosen = set()
    for architecture in wanted:
        if architecture.capability < OLDEST:
            report(f"leaving out {architecture}: the kernels need {Architecture(OLDEST)} or newer")
        elif architecture.capability in known_to_nvcc:
            chosen.add(architecture)
        else:
            nearest = max(known for known in known_to_nvcc if known < architecture.capability)
            stand_in = Architecture(nearest, ptx=True)
            report(f"this nvcc does not know {architecture}: building {stand_in} for it")
            chosen.add(stand_in)
    if not chosen:
        raise BuildError(
            f"the CUDA kernels need compute capability {Architecture(OLDEST)} or newer, got "
            f"{' '.join(map(str, wanted))}. Set TORCH_CUDA_ARCH_LIST, or BARACUDA_CPU_ONLY=1."
        )
    return sorted(each for each in chosen if each.ptx or each._replace(ptx=True) not in chosen)
