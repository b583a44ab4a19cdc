"""Packages the libraries that build_support/ compiles. docs/installing.md lists the switches."""

import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

from build_support.gate import add_gates
from build_support.library import build_library


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # A plain shared library, so its name carries no Python version.
        return fullname.replace(".", "/") + ".so"

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_library(), target)

    def run(self) -> None:
        super().run()
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).parent
        add_gates(package, with_sources=not self.inplace)


class WheelForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]

    def run(self) -> None:
        # Or the wheel would take along modules that an earlier version left there.
        shutil.rmtree(self.get_finalized_command("build").build_lib, ignore_errors=True)
        super().run()


setup(
    ext_modules=[Extension("baracuda_torch.libbaracuda", sources=[])],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForEveryPython},
)
