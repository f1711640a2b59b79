"""The ops of a speculative round, at a real vocabulary."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare, to_numpy
from metalrt import _dtypes, ops, reference
from metalrt._cases import map_arrays

VOCABULARY, RANK, CANDIDATES = 248_320, 256, 16
_DISTINCT = 970  # rows of a codebook, which repeats them; drawing them all would take seconds


class Round(Case):
    """Every lane has a copy of the same logits, so that one lane's reference serves for all."""

    def __init__(self, dev, lanes=1, rows=8, dtype="float32", temperature=None):
        super().__init__(dev)
        self.lanes, self.rows, self.temperature = lanes, rows, temperature
        logits = self.rng.standard_normal((1, rows, VOCABULARY), np.float32) * 3
        self.logits = logits.astype(_dtypes.to_numpy(dtype))

    def spread(self, array):
        return np.repeat(array, self.lanes, axis=0)

    def put_lanes(self, array):
        one = self.put(array)
        copies = self.dev.empty((self.lanes, *one.shape[1:]), one.dtype, storage=one.storage)
        copies.copy_from(one)
        return copies

    def sampling(self, uniforms):
        if self.temperature is None:
            return {}
        return {"temperature": np.float32([self.temperature]), "uniforms": np.float32([uniforms])}


class Selector(Round):
    def __init__(self, dev, **shape):
        super().__init__(dev, **shape)
        dtype = self.logits.dtype if dev.kind == "cpu" else _dtypes.to_numpy("bfloat16")

        def factor(*sizes):
            return (self.rng.standard_normal(sizes, np.float32) * 0.4).astype(dtype)

        self.hidden = factor(1, self.rows, RANK)
        repeats = (VOCABULARY // _DISTINCT, 1)
        self.codebooks = [np.tile(factor(_DISTINCT, RANK), repeats) for _ in range(2)]
        self.anchors = np.int32([1234])
        self.options = self.sampling(self.rng.random(self.rows - 1))
        self.expected = reference.dflash2_select(
            self.logits, self.hidden, *self.codebooks, self.anchors, **self.options
        )
        row = self.logits[0, 0].nbytes + (CANDIDATES + 2) * self.hidden[0, 0].nbytes
        self.bytes = self.lanes * (self.rows - 1) * row

    def _check(self, tokens, confidence):
        np.testing.assert_array_equal(to_numpy(tokens), self.spread(self.expected.tokens))
        assert_close(confidence, self.spread(self.expected.confidence), 1e-4)

    def metalrt(self):
        logits, hidden, anchors = map(self.put_lanes, (self.logits, self.hidden, self.anchors))
        arguments = (logits, hidden, *map(self.put, self.codebooks), anchors)
        options = map_arrays(self.put_lanes, self.options)
        out = ops.dflash2_select(*arguments, **options)

        def call():
            ops.dflash2_select(*arguments, **options, out=out)

        def verify():
            call()
            self._check(out.tokens, out.confidence)

        return Timed(call, verify)

    def _peer(self, convert, select, framework):
        """`select` is the greedy walk of the dflash package, with the confidence added."""
        lanes = (self.logits[:, 1:], self.hidden[:, 1:], self.anchors)
        arguments = [*map(convert, map(self.spread, lanes)), *map(convert, self.codebooks)]

        def call():
            return select(*arguments)

        return Timed(call, lambda: self._check(*call()), framework)

    def torch(self):
        import torch

        def select(logits, hidden, previous, predecessor, successor):
            unary, candidates = torch.topk(logits, CANDIDATES, sorted=False)
            hidden, following = hidden.float(), successor[candidates].float()
            tokens, scores = [], []
            for p in range(self.rows - 1):
                context = predecessor[previous] * hidden[:, p]
                scores.append(unary[:, p] + torch.einsum("br,bkr->bk", context, following[:, p]))
                previous = candidates[:, p].gather(-1, scores[-1].argmax(-1, keepdim=True))[:, 0]
                tokens.append(previous)
            return torch.stack(tokens, 1), torch.stack(scores, 1).softmax(-1).amax(-1)

        return self._peer(self.torch_tensor, select, "torch")

    def mlx(self):
        import mlx.core as mx

        def select(logits, hidden, previous, predecessor, successor):
            candidates = mx.argpartition(logits, -CANDIDATES, axis=-1)[..., -CANDIDATES:]
            unary = mx.take_along_axis(logits, candidates, axis=-1)
            hidden, following = hidden.astype(mx.float32), successor[candidates]
            tokens, scores = [], []
            for p in range(self.rows - 1):
                context = predecessor[previous] * hidden[:, p]
                scores.append(unary[:, p] + (following[:, p] * context[:, None]).sum(-1))
                best = scores[-1].argmax(-1, keepdims=True)
                previous = mx.take_along_axis(candidates[:, p], best, axis=-1)[:, 0]
                tokens.append(previous)
            return mx.stack(tokens, 1), mx.softmax(mx.stack(scores, 1), axis=-1).max(-1)

        return self._peer(self.mlx_array, select, "mlx")


class Accept(Round):
    """By default every draft stands, which is the most work."""

    def __init__(self, dev, accepted=None, **shape):
        super().__init__(dev, **shape)
        accepted = self.rows - 1 if accepted is None else accepted
        self.best = reference.topk(self.logits[:, :-1], CANDIDATES)[1]
        tokens = self.best[..., 0].copy()
        tokens[:, accepted:] = self.best[:, accepted:, 1]
        probabilities = np.full(self.best.shape, 1 / CANDIDATES, np.float32)
        self.draft = ops.Draft(tokens, self.best, probabilities, None)
        self.options = self.sampling([0.0] * (self.rows - 1) + [0.5])
        self.bytes = self.lanes * (accepted + 1) * self.logits[0, 0].nbytes

    def metalrt(self):
        logits, draft, options = map_arrays(self.put_lanes, (self.logits, self.draft, self.options))
        out = ops.accept(logits, draft, **options)

        def call():
            ops.accept(logits, draft, **options, out=out)

        def verify():
            call()
            expected = reference.accept(self.logits, self.draft, **self.options)
            np.testing.assert_array_equal(to_numpy(out.tokens), self.spread(expected.tokens))

        return Timed(call, verify)

    def metalrt_top16(self):
        """The yardstick: the selector's top-k, which reads one row fewer."""
        logits = self.put_lanes(self.logits[:, :-1])
        out = ops.topk(logits, CANDIDATES)

        def call():
            ops.topk(logits, CANDIDATES, out=out)

        def verify():
            call()
            np.testing.assert_array_equal(to_numpy(out[1]), self.spread(self.best))

        return Timed(call, verify)


class VerifyRows(Case):
    def __init__(self, dev, lanes=1, rows=8):
        super().__init__(dev)
        confidence = self.rng.random((lanes, rows - 1), np.float32) ** 0.2
        self.inputs = confidence, np.float32(1 + np.arange(lanes * rows + 1) * 0.05 / lanes)

    def metalrt(self):
        confidence, cost = map(self.put, self.inputs)
        out = ops.verify_rows(confidence, cost)

        def call():
            ops.verify_rows(confidence, cost, out=out)

        def verify():
            call()
            np.testing.assert_array_equal(to_numpy(out), reference.verify_rows(*self.inputs))

        return Timed(call, verify)


def _alone(name, **shape):
    return Row(name, shape, cpu={}, cuda={}, metal={})


def _selector(name, cpu=None, cuda=None, **shape):
    return Row(name, shape, cpu={"torch": cpu}, cuda={"torch": cuda}, metal={"mlx": None})


def _accept(name, cpu=None, **shape):
    gpu = {"metalrt_top16": None}
    return Row(name, shape, cpu={"metalrt_top16": cpu}, cuda=gpu, metal=gpu)


test_selector = compare(
    Selector,
    _selector("Selector", cpu=12, cuda=14),
    _selector("Selector, R = 16", rows=16),
    _alone("Selector, bfloat16 logits", dtype="bfloat16"),
    _alone("Selector, sampling", temperature=0.8),
    _selector("Selector, 64 lanes", lanes=64),
)
test_accept = compare(
    Accept,
    _accept("Greedy accept", cpu=1 / 1.2),
    _accept("Greedy accept, R = 16", rows=16),
    _accept("Greedy accept, bfloat16 logits", dtype="bfloat16"),
    _accept("Greedy accept, 64 lanes", lanes=64),
    _alone("Greedy accept, 64 lanes, 2 drafts stand", lanes=64, accepted=2),
    _alone("Sampled accept", temperature=0.8),
    _alone("Sampled accept, 64 lanes", lanes=64, temperature=0.8),
)
test_verify_rows = compare(
    VerifyRows, _alone("Verify rows"), _alone("Verify rows, 64 lanes of 16", lanes=64, rows=16)
)
