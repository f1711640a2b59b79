"""The commands of docs/performance.md, with a doctored baseline so that no real time decides."""

import json
import os

import pytest

from benchmarks import report
from tests.support.processes import run_python

ROW = ("benchmarks/test_overhead.py", "-k", "Buffers", "--seconds", "0.01")


def _scale(path, factor):
    results = json.loads(path.read_text())
    for benchmark in results["benchmarks"]:
        benchmark["stats"]["median"] *= factor
    path.write_text(json.dumps(results))


def test_a_slowdown_against_the_baseline_fails(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    command = ("-m", "pytest", *ROW, f"--benchmark-storage={tmp_path}")
    assert "| Gating call, Buffers |" in run_python(*command, "--benchmark-save=base", env=env)
    (baseline,) = tmp_path.rglob("*.json")
    comparison = (*command, "--benchmark-compare", "--benchmark-compare-fail=median:20%")
    _scale(baseline, 1e4)
    run_python(*comparison, env=env)
    _scale(baseline, 1e-8)
    assert "Performance has regressed" in run_python(*comparison, env=env, status=1)


def test_a_ratio_can_come_from_alternating_turns(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    path = tmp_path / "run.json"
    run_python("-m", "pytest", *ROW, "--turns", "3", f"--benchmark-json={path}", env=env)
    (records,) = report.merged([json.loads(path.read_text())["benchmarks"]]).values()
    (line,) = report.lines(records)
    assert [line.ours, line.theirs] == records[1]["in_turns"]


def test_a_saved_run_names_its_missing_peer(tmp_path, pytestconfig, monkeypatch):
    monkeypatch.chdir(pytestconfig.rootpath)
    (tmp_path / "onnxruntime.py").write_text("raise ModuleNotFoundError(name='onnxruntime')")
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    env |= {"CI": "", "PYTHONPATH": os.pathsep.join([str(tmp_path), env.get("PYTHONPATH", "")])}
    path = tmp_path / "run.json"
    row = ("benchmarks/test_indexer.py", "-k", "visible", "--seconds", "0.01")
    run_python("-m", "pytest", *row, f"--benchmark-json={path}", env=env)
    assert "(missing: onnxruntime)" in run_python("-m", "benchmarks.report", str(path), env=env)


def _record(contender, **fields):
    return {"row": "R", "contender": contender, "whole_call": False, "target": None} | fields


@pytest.mark.parametrize(
    ("peer", "cells"),
    [
        ({"seconds": 9.0, "device_seconds": 3e-6, "target": 2}, "| 3 µs | 1.5 | 2, **missed** |"),
        ({"seconds": 9.0, "device_seconds": 8e-6, "target": 2}, "| 8 µs | 4 | 2 |"),
        ({"missing": "fla"}, "| peer (missing: fla) |"),
    ],
)
def test_the_table_names_missed_targets_and_missing_peers(peer, cells):
    ours = _record("metalrt", seconds=1.0, device_seconds=2e-6, floor=1e-6, limit="memory")
    line = report.table([ours, _record("peer", **peer)])[-1]
    assert cells in line
    assert line.endswith("| 50% of memory |")


def test_a_repeated_row_comes_whole_from_the_run_with_the_median_ratio():
    def run(ours, theirs):
        times = {"metalrt": ours, "peer": theirs}
        fields = {"device": "D", "device_seconds": None}
        return [{"extra_info": _record(name, seconds=t, **fields)} for name, t in times.items()]

    (line,) = report.lines(report.merged([run(1.0, 9.0), run(4.0, 8.0), run(2.0, 2.0)])["D"])
    assert (line.ours, line.theirs) == (4.0, 8.0)
