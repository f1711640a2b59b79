"""Sample calls of the ops of a speculative round."""

from collections.abc import Iterator

import numpy as np

from metalrt import _dtypes
from metalrt._cases import Case
from metalrt.ops import Draft
from metalrt.ops._sampling.cases import peaked_logits, shaping
from metalrt.ops._speculation import dynamic_conv, reference

_LANES, _ROWS, _WIDTH = 3, 4, 16
_TEMPERATURES = np.array([0.0, 0.7, 1.3], np.float32)


def _selector(rng: np.random.Generator, vocabulary: int, rank: int, dtype: str) -> Case:
    shapes = ((_LANES, _ROWS, rank), (vocabulary, rank), (vocabulary, rank))
    factors = ((rng.standard_normal(s) * 0.4).astype(_dtypes.to_numpy(dtype)) for s in shapes)
    anchors = rng.integers(vocabulary, size=_LANES, dtype=np.int32)
    uniforms = rng.random((_LANES, _ROWS - 1), np.float32)
    return Case(
        "dflash2_select",
        dtype,
        (peaked_logits(rng, (_LANES, _ROWS, vocabulary), dtype), *factors, anchors),
        {"temperature": _TEMPERATURES, "uniforms": uniforms},
    )


def _accept(rng: np.random.Generator, vocabulary: int, dtype: str) -> Case:
    logits = peaked_logits(rng, (_LANES, _ROWS, vocabulary), dtype)
    ranked = np.argsort(-logits[:, :-1].astype(np.float32), kind="stable").astype(np.int32)
    tokens = ranked[..., 0].copy()
    tokens[0, -1] = ranked[0, -1, 1]
    probabilities = rng.dirichlet(np.ones(_WIDTH), tokens.shape).astype(np.float32)
    draft = Draft(tokens, ranked[..., :_WIDTH].copy(), probabilities, probabilities.max(-1))
    options = {
        "temperature": _TEMPERATURES,
        "uniforms": rng.random((_LANES, _ROWS), np.float32),
        "rows": np.array([_ROWS, _ROWS, 2], np.int32),
    }
    if dtype == "float32":
        options |= shaping(rng, vocabulary)
    return Case("accept", dtype, (logits, draft), options)


def _verify_rows(rng: np.random.Generator, lanes: int, *, lookahead: bool) -> Case:
    confidence = rng.uniform(0.3, 1.0, (lanes, 7)).astype(np.float32)
    share = np.arange(8 * lanes + 1) / lanes
    cost = (1 + 0.2 * share + 0.3 * (share > 3)).astype(np.float32)
    options = {
        "slope": 0.7,
        "intercept": np.linspace(0.0, -0.8, 7, dtype=np.float32),
        "maximum": rng.integers(1, 9, lanes, np.int32),
        "lookahead": lookahead,
    }
    return Case("verify_rows", f"{lanes} lanes", (confidence, cost), options)


def _dynamic_conv(rng: np.random.Generator) -> Case:
    shapes = ((_LANES, _ROWS, 144), (2, 144), (_LANES, _ROWS, 2, 9), (_LANES, _ROWS, 144))
    *args, residual = (rng.standard_normal(shape, np.float32) for shape in shapes)
    modules = (dynamic_conv, reference)
    return Case("dynamic_conv", "float32", tuple(args), {"residual": residual}, modules=modules)


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for dtype, vocabulary, rank in zip(
        _dtypes.FLOATS, (2100, 2051, 2104), (256, 21, 256), strict=True
    ):
        yield _selector(rng, vocabulary, rank, dtype)
        yield _accept(rng, vocabulary, dtype)
    yield _verify_rows(rng, 6, lookahead=False)
    yield _verify_rows(rng, 80, lookahead=True)
    yield _verify_rows(rng, 150, lookahead=False)
    yield _dynamic_conv(rng)
