"""The commands of docs/performance.md, run so that no real time decides."""

import json
import os
import re

import pytest

from benchmarks import compare, report
from tests.support.processes import run_python

ROW = ("benchmarks/test_overhead.py", "-k", "Buffers", "--seconds", "0.01")


def _compare(*options, status):
    env = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    command = ("-m", "benchmarks.compare", str(compare.ROOT), "--seconds=0", "--percent=1e6")
    return run_python(*command, *options, env=env, status=status)


def test_two_trees_take_turns_on_the_rows_named(monkeypatch):
    monkeypatch.chdir(compare.ROOT)
    (line,) = _compare("--row", "call, buffers", status=0).splitlines()
    assert re.fullmatch(r"Gating call, Buffers +[\d.]+ .s -> +[\d.]+ .s +[-+][\d.]+%", line)
    assert "nothing was compared" in _compare("--row", "no such row", status=1)


@pytest.mark.parametrize(
    ("ratios", "failure"),
    [
        ((1.2, 1.3, 1.2), "1 of 2 rows are over 10% slower"),
        ((1.08, 1.2, 1.0, 1.2, 1.3), "1 of 2 rows are over 10% slower"),
        ((1.4, 1.2, 1.0, 1.09, 0.9), None),
        ((1.4, 1.0, 1.0, 1.0), None),
        ((1.04,), None),
    ],
)
def test_a_doubtful_row_is_tried_until_three_attempts_agree(capsys, ratios, failure):
    attempts = iter(ratios)

    def measure(wanted):
        rows = {"A": compare.Timing(1, 1), "B": compare.Timing(1, next(attempts)), "New": None}
        return {row: timing for row, timing in rows.items() if wanted(row)}

    assert compare.verdict(compare.confirmed(measure, bool, 1.1), 1.1) == failure
    assert next(attempts, None) is None
    assert "New  not in the revision" in capsys.readouterr().out
    assert "nothing was compared" in compare.verdict({"New": None}, 1.1)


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
