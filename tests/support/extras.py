"""Runs examples and pages as a user would: in a new process, with only the extras that they name.

In pytest's own process they would find every package that is installed, and all that other tests
have imported. The child instead sees a folder of links to what `pip install` would have given.
"""

import os
import re
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

import metalrt
from bridge.build import ROOT
from tests.support.processes import run_python

_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
_EXTRAS = _PROJECT["optional-dependencies"]


def named_in(text):
    """The requirements that a text names: "the `a` and `b` extras", `.[a,b]` or `pip install c`."""
    phrases = re.findall(r"((?:`\w+`(?:,|\s|and)+)+)extras?\b", text)
    phrases += re.findall(r"pip install '?(?:\.|metalrt)\[(.+?)\]", text)
    extras = set(re.findall(r"\w+", " ".join(phrases))) & set(_EXTRAS)
    return [f"metalrt[{','.join(sorted(extras))}]", *re.findall(r"`pip install (\w+)`", text)]


def _needs(name, extra):
    if name != "metalrt":
        return metadata.requires(name) or ()
    return _EXTRAS[extra] if extra else _PROJECT["dependencies"]


def _distributions(requirements):
    """The names of what pip would install for them."""
    seen, pending = set(), [(text, "") for text in requirements]
    while pending:
        text, asked_by_extra = pending.pop()
        wanted = Requirement(text)
        if wanted.marker and not wanted.marker.evaluate({"extra": asked_by_extra}):
            continue
        for name, extra in {(wanted.name, extra) for extra in ("", *wanted.extras)} - seen:
            seen.add((name, extra))
            pending += [(needed, extra) for needed in _needs(name, extra)]
    return {name for name, _ in seen}


def run_with(requirements, *arguments):
    """Runs Python with nothing else installed, and returns what it printed."""
    entries = {"metalrt": Path(metalrt.__file__).parent}
    for distribution in map(metadata.distribution, _distributions(requirements) - {"metalrt"}):
        tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        entries |= {top: distribution.locate_file(top) for top in tops}
    with tempfile.TemporaryDirectory() as folder:
        for name, target in entries.items():
            Path(folder, name).symlink_to(target)
        return run_python("-S", *arguments, env=os.environ | {"PYTHONPATH": folder})


def run_example(name, *arguments):
    path = ROOT / "examples" / name
    return run_with(named_in(path.read_text()), path, *arguments)
