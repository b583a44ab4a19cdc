"""``python -m baracuda_torch``: what is installed, whether it works, and the cure if not.

``run`` and ``compare`` after it start an unedited program with the switch on.
"""

import argparse
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from . import Graph, __version__, aggregate, fill_, index_add, msort, segment_mean, topk, trace
from ._core.native import ops
from ._launcher import USAGE, launch_if_asked

_REINSTALL = "pip install --force-reinstall --no-deps ."
_OLDEST_CAPABILITY = (7, 5)
_FIRST_DRIVER_OF_CUDA = {12: 525, 13: 580}

_Version = tuple[int, int]


@dataclass(frozen=True)
class _Build:
    """CUDA's side of the library. A CPU-only build has no runtime, and sees no driver."""

    runtime: _Version | None
    driver: _Version | None
    architectures: list[_Version]

    @staticmethod
    def loaded() -> "_Build":
        runtime, driver, *architectures = ops._build_info()
        versions = [divmod(code // 10, 100) if code else None for code in (runtime, driver)]
        return _Build(versions[0], versions[1], [divmod(code // 10, 10) for code in architectures])


def _dotted(version: _Version) -> str:
    return f"{version[0]}.{version[1]}"


def _self_check(device: str) -> None:
    """Raises unless the main families of kernels give PyTorch's result on the CPU."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(300, 300, generator=generator, dtype=torch.float64)
    ids = torch.randperm(300, generator=generator) % 10
    sums = x[:10].index_add(0, ids, x)
    ours, our_ids = x.to(device, copy=True).requires_grad_(), ids.to(device)
    values = msort(ours).values
    edges = torch.stack([torch.arange(300, device=device), our_ids])
    results = {
        "msort": (values, x.sort().values),
        "msort's gradient": (torch.autograd.grad(values, ours, values)[0], x),
        "topk": (topk(ours, 5).values, x.topk(5).values),
        "aggregate": (aggregate(ours, Graph.from_edges(edges, 300))[:10], sums - x[:10]),
        "index_add": (index_add(ours[:10], 0, our_ids, ours), sums),
        "segment_mean": (segment_mean(ours, our_ids, 10, deterministic=True), (sums - x[:10]) / 30),
        "trace": (trace(ours), x.trace()),
        "fill_": (fill_(torch.zeros_like(ours), 3), torch.full_like(x, 3)),
    }
    for name, (got, expected) in results.items():
        if not torch.allclose(got.cpu(), expected):
            raise RuntimeError(f"{name} gave a wrong result")


def _cards() -> Iterator[tuple[str, str, _Version]]:
    """The device, name and compute capability of each GPU that PyTorch can use."""
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", card.name, (card.major, card.minor)


def _cure_for_driver(build: _Build) -> str | None:
    # A driver runs every runtime of its own major version.
    if not build.runtime or not build.driver or build.driver[0] >= build.runtime[0]:
        return None
    release = _FIRST_DRIVER_OF_CUDA.get(build.runtime[0])
    target = f" to {release} or newer" if release else ""
    return (
        f"The NVIDIA driver is too old: it runs CUDA {_dotted(build.driver)}, and this build needs "
        f"CUDA {build.runtime[0]}. Update the driver{target}, "
        f"or rebuild with an older toolkit: CUDA_HOME=<toolkit> {_REINSTALL}"
    )


def _cure_for_card(build: _Build, name: str, capability: _Version) -> str | None:
    if capability < _OLDEST_CAPABILITY:
        return f"{name} is too old: compute capability {_dotted(_OLDEST_CAPABILITY)} is the least."
    if not build.runtime:
        return f"To use {name}, rebuild with BARACUDA_CPU_ONLY unset: {_REINSTALL}"
    # Machine code also runs on later cards of the same major version.
    if any(
        major == capability[0] and minor <= capability[1] for major, minor in build.architectures
    ):
        return None
    return (
        f"This build has no machine code for {name}. Rebuild for it: "
        f"TORCH_CUDA_ARCH_LIST={_dotted(capability)} {_REINSTALL}"
    )


def _show(label: str, text: str) -> None:
    print(f"{label:<16}{text}", flush=True)


def _describe(build: _Build) -> None:
    _show("baracuda_torch", f"{__version__} in {Path(__file__).parent}")
    _show("back ends", f"CPU, CUDA {_dotted(build.runtime)}" if build.runtime else "CPU")
    _show("architectures", " ".join(map(_dotted, build.architectures)) or "none")
    _show("PyTorch", f"{torch.__version__} on Python {platform.python_version()}")
    no_driver = "none found" if build.runtime else "not used"
    _show("driver", f"CUDA {_dotted(build.driver)}" if build.driver else no_driver)


def _passes(device: str, description: str) -> bool:
    try:
        _self_check(device)
    except RuntimeError as error:
        _show(device, f"{description}: self-check FAILED: {error}")
        return False
    _show(device, f"{description}: self-check passed")
    return True


def _main() -> int:
    build = _Build.loaded()
    _describe(build)
    cures = [_cure_for_driver(build)]
    healthy = _passes("cpu", f"{torch.get_num_threads()} threads") and not any(cures)
    cards = list(_cards())
    for device, name, capability in cards:
        cures.append(_cure_for_card(build, name, capability))
        if build.runtime:
            healthy &= _passes(device, f"{name}, compute capability {_dotted(capability)}")
    if build.driver and not cards:
        cures.append(
            f"There is an NVIDIA driver, but PyTorch {torch.__version__} sees no GPU. Install a "
            "PyTorch built for this driver's CUDA version, and check CUDA_VISIBLE_DEVICES."
        )
    for cure in filter(None, dict.fromkeys(cures)):
        print(f"\n{cure}")
    return 0 if healthy else 1


if __name__ == "__main__":
    launch_if_asked()
    argparse.ArgumentParser(
        prog="python -m baracuda_torch",
        usage=f"%(prog)s [(run | compare) {USAGE}]",
        description="Checks the installation. `run` runs a program with the switch on, and "
        "`compare` runs it both ways.",
    ).parse_args()
    sys.exit(_main())
