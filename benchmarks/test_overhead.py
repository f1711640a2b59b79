"""What a call costs beside its kernel: the smallest op, against NumPy's smallest."""

import itertools
import os
import subprocess
import sys
import tempfile

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import ops, reference
from metalrt._core import cache

_GRAPH_CALLS = 100


class Gating(Case):
    def __init__(self, dev, arrays="buffers", mode="eager"):
        super().__init__(dev)
        shapes = [(1, 32), (1, 32), (32,), (32,)]
        self.inputs = [self.rng.standard_normal(shape, np.float32) for shape in shapes]
        self.convert = {"buffers": self.put, "numpy": np.copy, "torch": self.torch_tensor}[arrays]
        self.framework = "torch" if arrays == "torch" else "metalrt"
        self.mode = mode

    def _many_layouts(self):
        """dt_bias with more strides than the plan cache can hold."""
        self.inputs[3][:] = 0.5
        count = 4 * cache.CAPACITY
        values = self.put(np.full(32 * count, 0.5, np.float32))
        return [values[: 32 * step : step] for step in range(1, count)]

    def metalrt(self):
        a, b, a_log, dt_bias = map(self.convert, self.inputs)
        out = tuple(self.convert(np.zeros((1, 32), np.float32)) for _ in range(2))
        gdn_gating = ops.gdn_gating
        layouts = itertools.cycle(self._many_layouts() if self.mode == "miss" else ())

        def eager():
            gdn_gating(a, b, a_log, dt_bias, out=out)

        def unplanned():
            gdn_gating(a, b, a_log, next(layouts), out=out)

        call, calls = unplanned if self.mode == "miss" else eager, 1
        if self.mode == "graph":
            with self.dev.capture() as graph:
                for _ in range(_GRAPH_CALLS):
                    eager()
            call, calls = graph.replay, _GRAPH_CALLS

        def verify():
            call()
            for result, expected in zip(out, reference.gdn_gating(*self.inputs), strict=True):
                assert_close(result, expected, 1e-5)

        return Timed(call, verify, self.framework, calls, capturable=self.mode != "graph")

    def numpy_add(self):
        x, y, add = self.inputs[2], self.inputs[3], np.add
        total = np.empty_like(x)

        def call():
            add(x, y, out=total)

        def verify():
            call()
            assert_close(total, x.astype(np.float64) + y, 1e-6)

        return Timed(call, verify, "host")


def _row(name, times, **shape):
    """The target is to take at most `times` as long as the yardstick."""
    gpu = None if shape.get("arrays") == "numpy" else {}
    return Row(name, shape, cpu={"numpy_add": 1 / times}, cuda=gpu, metal=gpu, whole_call=True)


test_gating = compare(
    Gating,
    _row("Gating call, Buffers", 2),
    _row("Gating call, in a graph", 0.5, mode="graph"),
    _row("Gating call, NumPy arrays", 4, arrays="numpy"),
    _row("Gating call, torch tensors", 20, arrays="torch"),
    _row("Gating call, plan not cached", 200, mode="miss"),
)


class Import(Case):
    """A whole process, so the difference between the two is what metalrt adds."""

    def __init__(self, dev, module):
        super().__init__(dev)
        self.module = module

    def _process(self, modules):
        folder = tempfile.TemporaryDirectory()
        command = [sys.executable, "-c", f"import {modules}"]

        def call():
            cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder.name}
            subprocess.run(command, env=os.environ | cached, check=True)

        return Timed(call, verify=call, framework="host")

    def metalrt(self):
        return self._process(f"numpy, {self.module}")

    def numpy_alone(self):
        return self._process("numpy")


test_import = compare(
    Import,
    *(
        Row(f"Start Python and import {module}", {"module": module}, cpu={"numpy_alone": None})
        for module in ("metalrt", "metalrt.ops")
    ),
)
