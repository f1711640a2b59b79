"""The ops on logits at a real vocabulary, with every setting in an array, as in the decoder."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, assert_close, compare, to_numpy
from metalrt import ops, reference
from metalrt._cases import map_arrays

VOCABULARY = 248_320
_NEUTRAL = {"temperature": 0, "top_p": 1, "min_p": 0, "presence_penalty": 0}
_SORTED = {"cpu": {"torch": None}, "cuda": {"torch": None}, "metal": {}}
_ALONE = {"cpu": {}, "cuda": {}, "metal": {}}


class Sample(Case):
    """Logits fall off as in Zipf's law, with this power. A low one puts the mass in the tail."""

    def __init__(self, dev, lanes=1, power=1.6, top_k=0, **settings):
        super().__init__(dev)
        self.lanes = lanes
        self.logits = np.float32([20 - power * np.log(1 + self.rng.permutation(VOCABULARY))])
        self.options = {name: np.float32([x]) for name, x in (_NEUTRAL | settings).items()}
        self.options |= {"top_k": np.int32([top_k]), "uniforms": np.float32([0.37])}
        self.options["counts"] = np.int32(self.rng.random(self.logits.shape) < 0.002)
        self.expected = reference.sample(self.logits, **self.options).repeat(lanes)
        self.bytes = lanes * self.logits.nbytes * (2 if "presence_penalty" in settings else 1)

    def _timed(self, call, framework):
        def verify():
            np.testing.assert_array_equal(to_numpy(call()), self.expected)

        return Timed(call, verify, framework)

    def metalrt(self):
        logits, options = map_arrays(
            lambda x: self.put(x.repeat(self.lanes, axis=0)), (self.logits, self.options)
        )
        out = ops.sample(logits, **options)
        return self._timed(lambda: ops.sample(logits, **options, out=out), "metalrt")

    def torch(self):
        """Top-k and top-p in the usual way, by sorting."""
        import torch

        logits = self.torch_tensor(self.logits.repeat(self.lanes, axis=0))
        names = ("temperature", "top_k", "top_p", "uniforms")
        temperature, top_k, top_p, uniform = (self.options[name].item() for name in names)

        def call():
            if not temperature:
                return logits.argmax(-1)
            ranked, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
            chances = (ranked / temperature).softmax(-1)
            chances *= chances.cumsum(-1) - chances < top_p
            running = torch.zeros_like(logits).scatter(-1, tokens, chances).cumsum(-1)
            return (running <= uniform * running[:, -1:]).sum(-1)

        return self._timed(call, "torch")


_USUAL = {"temperature": 0.8, "top_k": 20, "top_p": 0.95}
test_sample = compare(
    Sample,
    Row("Greedy sample", **_SORTED),
    Row("Sample, no filter", {"temperature": 0.8}, **_ALONE),
    Row("Sample, top-k and top-p", _USUAL, **_SORTED),
    Row("Sample, top-k, top-p and a penalty", _USUAL | {"presence_penalty": 1.5}, **_ALONE),
    Row("Sample, top-p", {"temperature": 1, "top_p": 0.95}, **_SORTED),
    Row("Sample, top-p of a long tail", {"temperature": 1, "top_p": 0.9, "power": 1.0}, **_ALONE),
    Row("Sample, min-p", {"temperature": 1, "min_p": 0.05}, **_ALONE),
    Row("Sample, top-k and top-p, 32 lanes", _USUAL | {"lanes": 32}, **_ALONE),
)


class AdjustLogits(Case):
    """Qwen's presence penalty, or a constraint's mask."""

    def __init__(self, dev, lanes=1, masked=False):
        super().__init__(dev)
        self.logits = self.rng.standard_normal((lanes, VOCABULARY), np.float32)
        counts = np.int32(self.rng.random(self.logits.shape) < 0.002)
        self.options = {"counts": counts, "presence_penalty": np.full(lanes, 1.5, np.float32)}
        if masked:
            words = self.rng.integers(-(2**31), 2**31, (lanes, VOCABULARY // 32), np.int32)
            self.options = {"allowed": words}
        self.expected = reference.adjust_logits(self.logits, **self.options)
        self.bytes = self.logits.nbytes * (2 if masked else 3)

    def _timed(self, call, framework):
        return Timed(call, lambda: assert_close(call(), self.expected, 1e-6), framework)

    def metalrt(self):
        logits, options = map_arrays(self.put, (self.logits, self.options))
        out = ops.adjust_logits(logits, **options)
        return self._timed(lambda: ops.adjust_logits(logits, **options, out=out), "metalrt")

    def torch(self):
        logits, counts = map(self.torch_tensor, (self.logits, self.options["counts"]))
        return self._timed(lambda: logits - 1.5 * (counts > 0), "torch")


test_adjust_logits = compare(
    AdjustLogits,
    Row("Presence penalty", **_SORTED),
    Row("Presence penalty, 8 lanes", {"lanes": 8}, **_SORTED),
    Row("Token mask, 8 lanes", {"lanes": 8, "masked": True}, **_ALONE),
)


class Logprobs(Case):
    def __init__(self, dev, rows=1, top=0):
        super().__init__(dev)
        self.logits, self.top = 3 * self.rng.standard_normal((rows, VOCABULARY), np.float32), top
        self.tokens = self.rng.integers(VOCABULARY, size=rows, dtype=np.int32)
        self.bytes = self.logits.nbytes

    def _timed(self, call, framework):
        def verify():
            expected = reference.logprobs(self.logits[-2:], self.tokens[-2:], self.top)
            for result, wanted in zip(call(), expected, strict=True):
                assert_close(to_numpy(result)[-2:], wanted, 1e-5)

        return Timed(call, verify, framework)

    def metalrt(self):
        logits, tokens = self.put(self.logits), self.put(self.tokens)
        out = ops.logprobs(logits, tokens, self.top)
        return self._timed(lambda: ops.logprobs(logits, tokens, self.top, out), "metalrt")

    def torch(self):
        logits, tokens = self.torch_tensor(self.logits), self.torch_tensor(self.tokens).long()

        def call():
            table = logits.log_softmax(-1)
            return table.gather(-1, tokens[:, None])[:, 0], *table.topk(self.top)

        return self._timed(call, "torch")


test_logprobs = compare(
    Logprobs,
    Row("Log-probabilities, top 5", {"top": 5}, **_SORTED),
    Row("Log-probabilities, top 20, 8 lanes", {"rows": 8, "top": 20}, **_SORTED),
    Row("Log-probabilities of 128 rows", {"rows": 128}, **_SORTED),
)
