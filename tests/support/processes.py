"""Runs Python in a child process whose default device is a given one."""

import os
import subprocess
import sys
import textwrap

from tests.metal import standin


def environment(dev, **personality):
    if dev.kind == "metal":
        return standin.environment(**personality)
    isa = {"METALRT_ISA": dev.architecture} if dev.kind == "cpu" else {}
    return {**os.environ, "METALRT_DEVICE": dev.kind, **isa}


def run_python(*arguments, env=None, status=0, timeout=600):
    """Returns what the child printed, after checking how it ended."""
    child = subprocess.run(
        [sys.executable, *arguments], env=env, capture_output=True, text=True, timeout=timeout
    )
    assert child.returncode == status, f"exit {child.returncode}\n{child.stdout}\n{child.stderr}"
    return child.stdout + child.stderr


def run_code(code, env=None, **options):
    prelude = "import numpy as np, metalrt\nfrom metalrt import ops\n"
    return run_python("-c", prelude + textwrap.dedent(code), env=env, **options)
