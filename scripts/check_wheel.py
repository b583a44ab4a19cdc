"""Checks that a wheel is fit to release: python scripts/check_wheel.py dist/*.whl

It must hold what the build's switches ask for: the GPU code of TORCH_CUDA_ARCH_LIST, by default
that of "all", and the gates.
"""

import os
import re
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from build_support import architectures, gate, settings

ROOT = Path(__file__).parents[1]
MAX_BYTES = 50_000_000
LIBRARY = "baracuda_torch/libbaracuda.so"
ARCH_LIST = os.environ.get("TORCH_CUDA_ARCH_LIST") or "all"
WANTED = architectures.parse(ARCH_LIST) if settings.wants_cuda() else []
GPU_CODE = {f"sm_{a.capability}" for a in WANTED} | {
    f"compute_{a.capability}" for a in WANTED if a.ptx
}
UNSTABLE_SYMBOL = re.compile(r"^_?Py|\b(at|c10|caffe2|torch|pybind11)::")
UNSTABLE_LIBRARY = re.compile(r"python|c10|cuda")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def gpu_code(library: Path) -> Iterator[set[str]]:
    """The machine code (sm_) and PTX (compute_) of each compiled .cu file.

    Reads the fat binaries' headers, since NVIDIA's compiler comes without cuobjdump.
    """
    section = library.with_suffix(".fatbin")
    output_of("objcopy", "-O", "binary", "--only-section=.nv_fatbin", library, section)
    data = section.read_bytes()
    end = 0
    while (start := data.find(b"\x50\xed\x55\xba", end)) >= 0:
        header_size, size = struct.unpack_from("<6xHQ", data, start)
        entry, end = start + header_size, start + header_size + size
        found = set()
        while entry < end:
            kind, header_size, size, capability = struct.unpack_from("<H2xIQ12xI", data, entry)
            found.add(f"{'compute' if kind == 1 else 'sm'}_{capability}")
            entry += header_size + size
        yield found


def library_faults(library: Path) -> Iterator[str]:
    imported = output_of("nm", "--dynamic", "--undefined-only", "--demangle", library)
    for symbol in re.findall(r"^ +\w (.*)$", imported, re.MULTILINE):
        if UNSTABLE_SYMBOL.search(symbol):
            yield f"imports {symbol}"
    for needed in re.findall(r"NEEDED +(\S+)", output_of("objdump", "-p", library)):
        if UNSTABLE_LIBRARY.search(needed):
            yield f"links to {needed}"
    for found in list(gpu_code(library)) or [set()]:
        if found != GPU_CODE:
            yield f"holds GPU code for {sorted(found)}, not {sorted(GPU_CODE)}"


def gate_faults(archive: zipfile.ZipFile, folder: str) -> Iterator[str]:
    names = archive.namelist()
    for source in sorted((ROOT / gate.SOURCES).iterdir()):
        if f"baracuda_torch/gate/{source.name}" not in names:
            yield f"lacks the gate's source {source.name}"
    for torch in gate.wanted_for():
        name = f"baracuda_torch/{gate.recipe.file_name(torch, ROOT / gate.SOURCES)}"
        if name not in names:
            yield f"lacks the gate for {torch}"
            continue
        headers = output_of("objdump", "-p", archive.extract(name, folder))
        if re.search(r"NEEDED +\S*(python|cuda)", headers):
            yield f"has a gate that links to Python or CUDA: {name}"


def faults(wheel: Path) -> Iterator[str]:
    if not re.search(r"-py3-none-\w*linux\w+\.whl$", wheel.name):
        yield "is not tagged py3-none-<platform>"
    if wheel.stat().st_size >= MAX_BYTES:
        yield f"is not under {MAX_BYTES} bytes"
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory() as folder:
        if "baracuda_torch/py.typed" not in archive.namelist():
            yield "lacks py.typed"
        yield from library_faults(Path(archive.extract(LIBRARY, folder)))
        yield from gate_faults(archive, folder)


def main(wheel: Path) -> None:
    if found := list(faults(wheel)):
        sys.exit("\n".join(f"{wheel.name} {fault}" for fault in found))
    megabytes = wheel.stat().st_size / 1e6
    print(
        f"{wheel.name}: {megabytes:.1f} MB, kernels on the stable ABI, {' '.join(sorted(GPU_CODE))}"
    )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
