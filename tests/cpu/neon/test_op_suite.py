"""Every op test that reaches its device through `put` alone, run again on the NEON kernels."""

import importlib
import inspect
from pathlib import Path

import pytest

pytestmark = pytest.mark.linux


def _portable_members(module):
    members = vars(module)
    yield "pytestmark", members.get("pytestmark", [])
    for name, test in members.items():
        if name.startswith("test_"):
            arguments = set(inspect.signature(test).parameters)
            # A fixture from the module itself may choose a device, or replace `put`.
            if "put" in arguments and not arguments & {"dev", "gpu", "cuda", *members}:
                yield name, staticmethod(test)


for _path in sorted((Path(__file__).parents[2] / "ops").glob("*/test_*.py")):
    _module = importlib.import_module(f"tests.ops.{_path.parent.name}.{_path.stem}")
    _name = f"{_path.stem}_{_path.parent.name}".title().replace("_", "")
    globals()[_name] = type(_name, (), dict(_portable_members(_module)))
