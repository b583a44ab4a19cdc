"""Compiles csrc/ into libbaracuda.so with ninja.

torch.utils.cpp_extension is not used: it refuses to build CUDA beside a CPU-only PyTorch and
ties nvcc's version to PyTorch's. Here .cpp files see PyTorch but not CUDA, .cu files the reverse.
"""

import hashlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from build_support import architectures, cuda, gate, pytorch
from build_support.settings import BUILD_DIR, BuildError, report, switch, wants_cuda, words

_SOURCES = Path("csrc")
# A .cu.cpp file describes something once for both devices, and goes to both compilers.
_ENDINGS = {".cpp": ["*.cpp"], ".cu": ["*.cu", "*.cu.cpp"]}
# Without a jump table its switch is a tree of branches, which takes longer than most of the cases.
_INTERPRETER = _SOURCES / "formula/cuda/interpret.cu"
_HOST_FLAGS = [
    "-fPIC",
    "-fvisibility=hidden",
    "-fvisibility-inlines-hidden",
    # A sum then has the same bits whichever vector code the CPU picks at run time.
    "-ffp-contract=off",
    # Changes no result, and lets GCC use vectors in loops that choose between floats.
    "-fno-trapping-math",
]
_COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{_SOURCES}"]
_SANITIZER_FLAGS = [
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    "-fno-omit-frame-pointer",
    "-O1",
    "-g1",
]


def build_library() -> Path:
    """Brings the library up to date and returns its path."""
    if sys.platform == "win32":
        raise BuildError("Windows is not supported: build inside WSL")
    torch = pytorch.find()
    if torch is None:
        raise BuildError(f"the build needs PyTorch's headers: pip install '{pytorch.REQUIREMENT}'")

    compile_commands = {".cpp": _host_compile_command(torch)}
    own_flags = {}
    libraries = [f"-L{torch}/lib", *words("LDFLAGS"), "-ltorch_cpu", "-ldl"]
    if wants_cuda():
        toolkit = cuda.find_or_fetch()
        compile_commands[".cu"] = _cuda_compile_command(toolkit)
        if toolkit.version() >= (12, 4):
            own_flags[_INTERPRETER] = "--jump-table-density=0"
        libraries += [*toolkit.library_flags(), "-lcudart_static", "-lrt"]
        # Keeps our CUDA runtime private, so that it and PyTorch's never mix.
        libraries.append("-Wl,--exclude-libs,ALL")
    else:
        report("building for the CPU only")

    library = BUILD_DIR / "libbaracuda.so"
    _run_ninja(_ninja_file(compile_commands, libraries, library, own_flags))
    return library


def _host_compiler(*flags: str) -> list[str]:
    compiler = words("CXX") or ["c++"]
    if not shutil.which(compiler[0]):
        raise BuildError(f"found no C++ compiler {compiler[0]!r}: install g++ or clang, or set CXX")
    sanitizers = _SANITIZER_FLAGS if switch("BARACUDA_SANITIZE") else []
    return [*compiler, "-pthread", *flags, *sanitizers, *words("CXXFLAGS")]


def _host_compile_command(torch: Path) -> list[str]:
    headers = gate.recipe.headers_of(torch)
    return _host_compiler(
        *_COMMON_FLAGS,
        *_HOST_FLAGS,
        "-Wall",
        f"-isystem{headers}",
        f"-ffile-prefix-map={headers.parent}=torch",
        f"-DTORCH_TARGET_VERSION={pytorch.TARGET_VERSION}",
        *(["-DBARACUDA_CUDA"] if wants_cuda() else []),
    )


def _cuda_compile_command(toolkit: cuda.Toolkit) -> list[str]:
    targets = architectures.choose(toolkit.capabilities())
    report(f"building CUDA kernels for {' '.join(map(str, targets))} with {toolkit.nvcc}")
    return [
        toolkit.nvcc,
        *_COMMON_FLAGS,
        "-Ibuild_support/include",  # lets older toolkits compile against a newer glibc
        "--x=cu",
        "--expt-relaxed-constexpr",
        "-DBARACUDA_CUDA",
        f"-DBARACUDA_OLD_PTX={int(any(t.ptx and t.capability < 90 for t in targets))}",
        f"-Xcompiler={','.join(_HOST_FLAGS)}",
        "-Xfatbin=-compress-all",
        *(["--threads=2"] if len(targets) > 1 else []),
        *(target.nvcc_flag for target in targets),
        *words("NVCCFLAGS"),
    ]


def _ninja_file(
    compile_commands: dict[str, list[str]],
    libraries: list[str],
    library: Path,
    own_flags: dict[Path, str],
) -> str:
    lines = [f"builddir = {BUILD_DIR}"]
    objects = []
    for suffix, command in compile_commands.items():
        # One folder for each command line, so that going back to earlier settings costs nothing.
        rule = f"{suffix[1:]}-{hashlib.sha256(_shell(command).encode()).hexdigest()[:8]}"
        lines += [
            f"rule {rule}",
            f"  command = {_shell(command)}$own_flags -MD -MF $out.d -c $in -o $out",
            "  depfile = $out.d",
            "  deps = gcc",
            "  description = compiling $in",
        ]
        sources = (path for end in _ENDINGS[suffix] for path in _SOURCES.rglob(end))
        for source in sorted(path for path in sources if path.parent != gate.SOURCES):
            objects.append(f"{BUILD_DIR / rule / source.relative_to(_SOURCES)}.o")
            lines.append(f"build {objects[-1]}: {rule} {source}")
            if source in own_flags:
                lines.append(f"  own_flags = $ {own_flags[source]}")
    lines += [
        "rule link",
        f"  command = {_shell(_host_compiler('-shared'))} $in {_shell(libraries)} -o $out",
        "  description = linking $out",
        f"build {library}: link {' '.join(objects)}",
    ]
    return "\n".join(lines) + "\n"


def _shell(command: list[str]) -> str:
    return shlex.join(command).replace("$", "$$")


def _find_ninja() -> str:
    # The Python package comes first, activated or not, as it does in an isolated build:
    # releases of ninja cannot read each other's logs, and so would compile everything again.
    for package in importlib.metadata.distributions(name="ninja"):
        for file in package.files or ():
            if file.match("bin/ninja"):
                return str(file.locate())
    if ninja := shutil.which("ninja"):
        return ninja
    raise BuildError("the build needs ninja: pip install ninja")


def _run_ninja(text: str) -> None:
    BUILD_DIR.mkdir(exist_ok=True)
    manifest = BUILD_DIR / "build.ninja"
    manifest.write_text(text)
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    if subprocess.run([_find_ninja(), "-f", manifest, *jobs]).returncode:
        raise BuildError("compiling failed; the compiler's message is above")
