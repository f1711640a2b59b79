"""Gemma 4, gpt-oss, LFM2 and the smallest types, at real shapes.

On a GPU, the peer "nearest" is the most similar Qwen in Q4_K, with its time scaled to the same
bytes, or for a prefill to the same arithmetic.
"""

import dataclasses
import functools

from benchmarks.harness import Row, compare
from benchmarks.test_tokens import Tokens

_PHASES = {
    "decode": ({}, 1.3),
    "8 rows": ({"rows": 8}, 2),
    "prefill 512": ({"rows": 512, "keys": 0}, 2),
}
_DENSE, _LARGE, _EXPERTS = "Qwen3-4B", "Qwen3.5-27B", "Qwen3.5-35B-A3B"
_SMALL_TYPES = "Q2_K", "Q3_K", "IQ3_S", "MXFP4"


@functools.lru_cache(maxsize=1)
def _cases(dev, name):
    return {phase: Tokens(dev, name, "Q4_K", **shape) for phase, (shape, _) in _PHASES.items()}


class Family(Tokens):
    def __init__(self, dev, name, kind, phase, like):
        super().__init__(dev, name, kind, **_PHASES[phase][0])
        self.phase, self.like = phase, like

    def nearest(self):
        other = _cases(self.dev, self.like)[self.phase]
        timed = other.metalrt()
        share = other.flops / self.flops if self.rows > 16 else other.bytes / self.bytes
        return dataclasses.replace(timed, calls=timed.calls * share)


def _rows(name, kind, devices, like=None):
    for phase, (_, target) in _PHASES.items():
        peers = {"cpu": {"llama_cpp": target}, "metal": {"llama_cpp": None}}
        peers["cuda"] = {"nearest": 0.85}
        shape = {"name": name, "kind": kind, "phase": phase, "like": like}
        yield Row(f"{name} {kind}, {phase}", shape, **{x: peers[x] for x in devices.split()})


test_architectures = compare(
    Family,
    *_rows("Gemma 4 31B (6 layers)", "Q4_K", "cpu"),
    *_rows("Gemma 4 26B-A4B (3 layers)", "Q4_0", "cpu"),
    *_rows("gpt-oss (4 layers)", "MXFP4", "cpu"),
    *_rows("Gemma 4 E2B", "Q4_K", "cpu metal cuda", _DENSE),
    *_rows("LFM2-1.2B", "Q4_K", "cpu metal cuda", _DENSE),
    *(row for kind in _SMALL_TYPES for row in _rows("LFM2-1.2B", kind, "cpu metal")),
    *(row for kind in _SMALL_TYPES for row in _rows(_DENSE, kind, "cuda", _DENSE)),
    *_rows("Gemma 4 26B-A4B", "Q4_0", "metal cuda", _EXPERTS),
    *_rows("gpt-oss-20b", "MXFP4", "metal cuda", _EXPERTS),
    *_rows("Gemma 4 31B", "Q4_K", "cuda", _LARGE),
)
