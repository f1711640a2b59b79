"""mypy accepts right calls, and refuses wrong ones on their line."""

import re
import subprocess
import sys

from bridge.build import ROOT

PROGRAM = """
from typing import assert_type

import numpy as np

import metalrt
from metalrt import models, ops
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt.ops._topk import kernels

x = metalrt.device().zeros((2, 8))
assert_type(ops.topk(x, 2, lengths=[3, 4]), tuple[metalrt.Buffer, metalrt.Buffer])
assert_type(ops.dflash2_select(x, x, x, x, [0]).tokens, metalrt.Buffer)
ops.rms_norm(np.ones(8), x).mean()
metalrt.reference.topk(np.ones(8), 2)
pipeline: metalrt.Pipeline = metalrt.device().compile("").pipeline("k")
assert_type(next(models.load("name").decoder().sequence().generate([1])), int)

ops.topk("hello", 2)  # wrong
ops.topk(x, 2)[0].nunpy()  # wrong
ops.gated_delta_rule(x, x, x, x, x, x, head_map="groupd")  # wrong
metalrt.referense  # wrong


def plan(p: Planner, scores: Layout) -> None:
    params = kernels.TopkParams(scores=scores, length=8)
    kernels.topk_select(p, params._replace(k=2), 1, 512, Buckets=1, origins=None)
    kernels.TopkParams(lenght=8)  # wrong
    kernels.TopkParams(scores=8)  # wrong
    params._replace(kk=2)  # wrong
    kernels.topk_select(p, params, 1, 512, Bukets=1, origins=None)  # wrong
    kernels.topk_select(p, params, 1, 512, Buckets=1)  # wrong
"""


def test_mypy_refuses_just_the_wrong_lines(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    refused = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    wrong = {i for i, line in enumerate(PROGRAM.split("\n"), start=1) if line.endswith("# wrong")}
    assert refused == wrong, report
