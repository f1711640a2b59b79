"""scripts/standin runs a user's own script."""

import pytest

from bridge.build import ROOT
from tests.metal.kernel import SOURCE
from tests.support.processes import run_python

pytestmark = pytest.mark.standin

SCRIPT = f"""
import sys, metalrt
dev = metalrt.device()
x, increment = dev.zeros(64, "int32"), dev.compile({SOURCE!r}).pipeline("increment")
with dev.encoder() as encoder:
    encoder.dispatch(increment, [x], groups=1, threads=int(sys.argv[2]))
print(dev.kind, increment.max_threads, x.numpy().sum())
"""


def test_a_script_runs_from_any_folder_and_a_fault_names_its_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(SCRIPT)
    command = (ROOT / "scripts" / "standin", "--max-threads", "832", "own.py", "--threads")
    assert run_python(*command, "40") == "metal 832 40\n"
    assert "program_source:5" in run_python(*command, "65", status=1)
