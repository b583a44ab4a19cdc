"""Chooses the GPU architectures to compile for."""

import os
import re
from typing import NamedTuple

from build_support import driver
from build_support.settings import BuildError, report

OLDEST = 75
# Machine code also runs on later cards of its major version, and PTX on all later cards.
# So 10.0's PTX serves 11.0, as well as whatever follows 12.x.
_ALL = "7.5 8.0 8.9 9.0 10.0+PTX 12.0"
# Beside numbers and "native", TORCH_CUDA_ARCH_LIST takes these names, in any case.
NAMED = {
    "all": _ALL,
    "common": _ALL,
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
    "blackwell+tegra": "11.0",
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
        if name == "native":
            parsed += _native()
        elif name in NAMED:
            parsed += parse(NAMED[name])
        elif found := re.fullmatch(r"(\d+)\.(\d)([af]?)", name):
            parsed.append(Architecture(int(found[1] + found[2]), found[3], name != word.lower()))
        else:
            raise BuildError(
                "TORCH_CUDA_ARCH_LIST takes entries such as 8.0, 9.0+PTX, Hopper, native or all; "
                f"got {word!r}"
            )
    return parsed


def _native() -> list[Architecture]:
    """This machine's cards, with PTX for newer ones; without a card, all that we support."""
    cards = driver.capabilities()
    newest = max([OLDEST, *cards])
    return [Architecture(card, ptx=card == newest) for card in cards] or parse("all")


def choose(known_to_nvcc: set[int]) -> list[Architecture]:
    """What TORCH_CUDA_ARCH_LIST asks for, by default "native", as far as nvcc can build it."""
    wanted = parse(os.environ.get("TORCH_CUDA_ARCH_LIST", "")) or _native()
    chosen = set()
    for architecture in wanted:
        if architecture.capability < OLDEST:
            report(f"leaving out {architecture}: the kernels need {Architecture(OLDEST)} or newer")
            if architecture.ptx and not any(w.ptx and w.capability >= OLDEST for w in wanted):
                chosen.add(Architecture(OLDEST, ptx=True))  # its PTX was to serve the later cards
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
