"""Builds libmetalrt and the Cython modules that link to it."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

sys.path.insert(0, str(Path(__file__).resolve().parent))
from bridge import build

if sys.platform not in ("darwin", "linux"):
    raise SystemExit("metalrt runs on macOS and Linux")

# The system to build for, which scripts/cross-wheel makes macOS on Linux.
SYSTEM = "darwin" if sysconfig.get_platform().startswith("macosx") else "linux"
MACHINE = platform.machine()
TARGET_FLAGS = []
if SYSTEM == "darwin":
    os.environ.update(build.mac_environment(os.environ, MACHINE))
    MACHINE = os.environ["ARCHFLAGS"].split()[1]
    TARGET_FLAGS = [f"-mmacosx-version-min={os.environ['MACOSX_DEPLOYMENT_TARGET']}"]


def words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


class BuildWithLibrary(build_ext):
    def run(self) -> None:
        package = Path("." if self.inplace else self.build_lib, "metalrt")
        for folder in ("lib", "include"):
            (package / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy("bridge/metalrt.h", package / "include")
        self.place_shaders(package / "shaders")
        with ThreadPoolExecutor() as pool:  # Cython keeps only one core busy
            library = pool.submit(self.build_library, package / "lib" / build.library_name(SYSTEM))
            self.translate_cython()
            library.result()
        self.library_dirs.append(str(package / "lib"))
        self.parallel = self.parallel or os.cpu_count()
        super().run()

    def place_shaders(self, target: Path) -> None:
        """A build in place links to them, so that editing a shader needs no new build."""
        if not self.inplace:
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("shaders", target)
        elif not target.is_symlink():
            target.symlink_to("../shaders")

    def build_library(self, library: Path) -> None:
        compiler = words("CC") or shlex.split(sysconfig.get_config_var("CC") or "cc")
        compiler += words("CFLAGS") + TARGET_FLAGS
        if SYSTEM == "darwin":
            compiler += words("ARCHFLAGS")
        units = build.library_units(SYSTEM, MACHINE)
        objects = build.compile_units(compiler, units, Path(self.build_temp, "bridge"))
        flags = words("LDFLAGS") + build.library_link_flags(SYSTEM)
        subprocess.run([*compiler, *objects, "-o", library, *flags], check=True)

    def translate_cython(self) -> None:
        """Done here, so that an sdist or the package's metadata costs no translation."""
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            compiler_directives=build.CYTHON_DIRECTIVES,
            cache=os.environ.get("METALRT_CYTHON_CACHE") or False,
        )
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]


setup(
    ext_modules=[
        Extension(
            name,
            [source],
            include_dirs=["bridge", numpy.get_include()],
            define_macros=list(build.EXTENSION_DEFINES),
            extra_compile_args=[*build.EXTENSION_FLAGS, *TARGET_FLAGS],
            extra_link_args=[*build.extension_link_flags(SYSTEM), *TARGET_FLAGS],
            depends=["bridge/metalrt.h"],
        )
        for name, source in build.extension_sources().items()
    ],
    cmdclass={"build_ext": BuildWithLibrary},
)
