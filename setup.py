"""Builds libmetalrt and the Cython modules that link to it."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
import native_build

SYSTEM = "darwin" if sys.platform == "darwin" else "linux"
if SYSTEM == "darwin":
    os.environ.setdefault("MACOSX_DEPLOYMENT_TARGET", native_build.MACOS_FLOOR)
    # A universal2 Python would otherwise build the modules for two processors.
    os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")


def _compiler_and_machine() -> tuple[list[str], str]:
    command = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc")
    command += shlex.split(os.environ.get("CFLAGS", ""))
    if SYSTEM != "darwin":
        return command, platform.machine()
    machines = re.findall(r"-arch\s+(\w+)", os.environ["ARCHFLAGS"])
    if len(machines) != 1:
        raise SystemExit("metalrt builds for one processor at a time: set ARCHFLAGS='-arch arm64'")
    return [*command, "-arch", machines[0]], machines[0]


class BuildWithLibrary(build_ext):
    def run(self) -> None:
        package = Path("src" if self.inplace else self.build_lib, "metalrt")
        for folder in ("lib", "include"):
            (package / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy("bridge/metalrt.h", package / "include")

        compiler, machine = _compiler_and_machine()
        units = native_build.library_units(SYSTEM, machine)
        objects = native_build.compile_units(compiler, units, Path(self.build_temp, "bridge"))
        library = package / "lib" / native_build.library_name(SYSTEM)
        flags = shlex.split(os.environ.get("LDFLAGS", "")) + native_build.library_link_flags(SYSTEM)
        subprocess.run([*compiler, *objects, "-o", library, *flags], check=True)

        self.library_dirs.append(str(library.parent))
        self.parallel = self.parallel or os.cpu_count()
        super().run()


extensions = [
    Extension(
        name,
        [source],
        include_dirs=["bridge", numpy.get_include()],
        define_macros=list(native_build.EXTENSION_DEFINES),
        extra_compile_args=list(native_build.EXTENSION_FLAGS),
        extra_link_args=native_build.extension_link_flags(SYSTEM),
        depends=["bridge/metalrt.h"],
    )
    for name, source in native_build.extension_sources().items()
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["src"],
        compiler_directives=native_build.CYTHON_DIRECTIVES,
    ),
    cmdclass={"build_ext": BuildWithLibrary},
)
