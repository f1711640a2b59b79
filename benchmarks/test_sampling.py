"""`sample` at a real vocabulary, with every setting in an array, as the decoder calls it."""

import numpy as np

from benchmarks.harness import Case, Row, Timed, compare, to_numpy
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
