"""Each op at ten times its usual size, against ten calls at the usual size on as much data.

A ratio near 1 or above means that time grows no faster than the work.
"""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare
from metalrt import ops, reference
from metalrt._cases import map_arrays
from metalrt._dtypes import to_numpy
from metalrt.ops._gdn.inputs import Heads, layer_inputs

_TIMES = 10
_CHECKED_TOKENS = 32


class _Growth(Case):
    """`self.data` has the usual size along `axis`. `run` takes ten times that, or a tenth of it."""

    axis = 1

    def __init__(self, dev):
        super().__init__(dev)
        self.dtype = "float32" if dev.kind == "cpu" else "bfloat16"
        self.data = self.usual_data()
        self.large = [self.put(np.concatenate([x] * _TIMES, self.axis)) for x in self.data]

    def normal(self, *shape, dtype="float32"):
        return self.rng.standard_normal(shape, np.float32).astype(to_numpy(dtype))

    def _part(self, index):
        size = self.data[0].shape[self.axis]
        window = (*(slice(None),) * self.axis, slice(index * size, (index + 1) * size))
        return [array[window] for array in self.large]

    def _timed(self, parts):
        out = self.run(*parts[0], out=None)
        self.check(out, [np.array(array) for array in parts[0]])

        def call():
            for part in parts:
                self.run(*part, out=out)

        return Timed(call, verify=call)

    def metalrt(self):
        return self._timed([self.large])

    def ten_usual_calls(self):
        return self._timed([self._part(index) for index in range(_TIMES)])


class Layer(_Growth):
    """It is made of the conv and the delta rule."""

    def usual_data(self):
        inputs = layer_inputs(self.rng, (1, 2048), Heads(16, 32, 128, 128), self.dtype)
        self.rest = inputs[4:]
        return inputs[:4]

    def run(self, *inputs, out):
        if out is None:
            self.placed = map_arrays(self.put, self.rest)
        return ops.gdn_layer(*inputs, *self.placed, out=out)

    def check(self, y, inputs):
        first = (x[:, :_CHECKED_TOKENS] for x in inputs)
        expected = reference.gdn_layer(*first, *map_arrays(np.copy, self.rest))
        assert_close(y[:, :_CHECKED_TOKENS], expected, 1e-5 if self.dtype == "float32" else 1e-2)


class Topk(_Growth):
    def usual_data(self):
        return [self.normal(64, 32768)]

    def run(self, scores, out):
        return ops.topk(scores, 512, out=out)

    def check(self, result, inputs):
        assert_close(result[1][:1], reference.topk(inputs[0][:1], 512)[1], 0)


class Indexer(_Growth):
    def usual_data(self):
        self.query = self.normal(1, 1, 64, 128, dtype=self.dtype), self.normal(1, 1, 64)
        self.placed = map_arrays(self.put, self.query)
        return [self.normal(1, 32768, 128, dtype=self.dtype)]

    def run(self, keys, out):
        return ops.indexer_topk(self.placed[0], keys, self.placed[1], out=out)

    def check(self, indices, inputs):
        scores = reference.indexer_scores(self.query[0], inputs[0], self.query[1]).ravel()
        assert_close(scores[np.array(indices).ravel()], np.sort(scores)[:-513:-1], 1e-5)


class Selector(_Growth):
    axis = 0

    def usual_data(self):
        codebook = np.resize(self.normal(1021, 256), (248320, 256))
        self.codebooks = codebook, np.roll(codebook, 1, axis=1)
        self.placed = map_arrays(self.put, self.codebooks)
        return [self.normal(1, 8, 248320), self.normal(1, 8, 256), np.array([5], np.int32)]

    def run(self, logits, hidden, anchors, out):
        return ops.dflash2_select(logits, hidden, *self.placed, anchors, out=out)

    def check(self, draft, inputs):
        logits, hidden, anchors = (x[-1:] for x in inputs)
        expected = reference.dflash2_select(logits, hidden, *self.codebooks, anchors)
        assert_close(draft.tokens[-1:], expected.tokens, 0)


class Capture(Case):
    """Each step adds a link to one chain, and a copy that could join any earlier stage."""

    def _timed(self, graphs):
        steps = 30_000 // graphs
        chain, apart = (self.put(np.zeros((steps + 1, 4), np.float32)) for _ in range(2))
        ones = self.put(np.ones(4, np.float32))
        chain[0].copy_from(ones)

        def call():
            for _ in range(graphs):
                with self.dev.capture() as graph:
                    for step in range(steps):
                        chain[step + 1].copy_from(chain[step])
                        apart[step].copy_from(ones)
            return graph

        def verify():
            call().replay()
            assert np.array(chain).all() and np.array(apart[:steps]).all()

        return Timed(call, verify, capturable=False)

    def metalrt(self):
        return self._timed(1)

    def ten_usual_calls(self):
        return self._timed(_TIMES)


def _row(name):
    return Row(name, **{kind: {"ten_usual_calls": None} for kind in ("cpu", "cuda", "metal")})


test_layer = compare(Layer, _row("Layer, T = 20,480"))
test_topk = compare(Topk, _row("Top-512 of 64 x 327,680"))
test_indexer = compare(Indexer, _row("Indexer, 1 query x 327,680 keys"))
test_selector = compare(Selector, _row("Selector, 10 lanes"))
test_capture = compare(Capture, Row("Capture of 30,000 steps", cpu={"ten_usual_calls": None}))
