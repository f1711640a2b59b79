"""Whether the CPU's workers and PyTorch's slow each other down, when a model alternates them."""

import os
from unittest import mock

import numpy as np

import metalrt
from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import ops, reference
from metalrt.ops._gdn.inputs import Heads, rule_inputs


class Alternating(Case):
    """A matrix product in PyTorch, and then a step of the recurrence."""

    def __init__(self, dev):
        super().__init__(dev)
        self.inputs = rule_inputs(self.rng, (1, 1), Heads(16, 32, 128, 128))
        self.matrices = [self.rng.standard_normal((n, 1024), np.float32) for n in (8, 2048)]

    def _timed(self, dev):
        import torch

        x, weight = map(self.torch_tensor, self.matrices)
        *arrays, o = map(dev.array, (*self.inputs, self.inputs[2]))

        def product():
            return torch.nn.functional.linear(x, weight)

        def step():
            return ops.gated_delta_rule(*arrays, qk_l2norm=True, out=o)

        def call():
            product()
            step()

        def verify():
            expected = reference.gated_delta_rule(*map(np.copy, self.inputs), qk_l2norm=True)
            assert_close(step(), expected, 1e-5)
            assert_close(product(), self.matrices[0] @ self.matrices[1].T, 1e-5)

        return Timed(call, verify, "host")

    def metalrt(self):
        return self._timed(self.dev)

    def without_workers(self):
        with mock.patch.dict(os.environ, METALRT_NUM_THREADS="1"):
            return self._timed(metalrt.Device("cpu"))


test_alternating = compare(
    Alternating, Row("A PyTorch product and a step, in turn", cpu={"without_workers": None})
)
