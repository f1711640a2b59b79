"""Builds and runs C programs against the header and library that the package ships."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from bridge.build import ROOT
from tests.metal import standin
from tests.metal.standin import toolchain

API_TEST = Path(__file__).with_name("api_test.c")


def build(source, program):
    package = toolchain.metalrt_folder()
    command = ["cc", "-std=c11", "-Wall", "-Wextra", "-Werror", source, "-o", program]
    command += [f"-I{package / 'include'}", f"-I{package / 'shaders'}", f"-L{package / 'lib'}"]
    subprocess.run([*command, "-lmetalrt", f"-Wl,-rpath,{package / 'lib'}"], check=True)
    return program


def run(program, kind, library=None):
    """On Linux, "metal" is the stand-in, or `library` in its place, and a leak is a failure."""
    variables = dict(os.environ)
    if kind == "metal" and standin.IN_USE:
        compiler = ["env", "-u", "LD_PRELOAD", sys.executable, "-m", "tests.metal.standin.shaders"]
        variables.update(
            LD_PRELOAD=str(library or toolchain.build()),
            METALRT_STANDIN_COMPILER=shlex.join(compiler),
            METALRT_STANDIN_NO_LEAKS="1",
        )
    return subprocess.run([program, kind], env=variables, cwd=ROOT, capture_output=True, text=True)
