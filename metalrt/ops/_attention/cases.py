"""Sample calls of attention, which between them reach each of its kernels."""

from collections.abc import Iterator

import numpy as np

from metalrt._batch import Batch
from metalrt._cases import Case
from metalrt._dtypes import FLOATS, to_numpy
from metalrt.ops._attention import block_keys, reference
from metalrt.ops._attention.rope import Rope


def _case(
    rng: np.random.Generator, dtypes: tuple[str, str], tokens: int, group: int, dim: int
) -> Case:
    """A sequence on shuffled pages, beside one of padding."""

    def drawn(*shape: int, dtype: str = "float32") -> np.ndarray:
        return rng.standard_normal(shape).astype(to_numpy(dtype))

    q, gate = drawn(2, tokens, group, dim), drawn(2, tokens, group, dim)
    k, v = drawn(2, tokens, 1, dim), drawn(2, tokens, 1, dim)
    caches = [drawn(4, 16, 1, dim, dtype=dtype) for dtype in dtypes]
    frequencies = np.geomspace(1, 1e-5, dim // 4, dtype=np.float32)
    options = {
        "page_table": np.array([[2, 0, 3, 1]], np.int32),
        "rope": Rope(frequencies, q_norm=drawn(dim), k_norm=drawn(dim), v_norm=dim > 256),
        "gate": gate,
        "sinks": drawn(group),
        "batch": Batch(slots=np.array([-1, 0], np.int32)),
    }
    label = f"{' and '.join(dict.fromkeys(dtypes))}, T = {tokens}, d = {dim}"
    arguments = q, k, v, *caches, np.array([0, 37], np.int32)
    return Case("attention", label, arguments, options, 1e-5 if "float32" in dtypes else 1e-2)


def _sparse(case: Case, rng: np.random.Generator) -> Case:
    """The same call of two tokens with lists of blocks, which only reads the caches."""
    q, _, _, *others = case.args
    blocks = rng.integers(-1, 10, (2, 2, 5), np.int32)
    options = {**case.kwargs, "blocks": blocks, "block_size": 4}
    return Case(case.op, f"{case.label}, sparse", (q, None, None, *others), options, case.tolerance)


def _block_keys(case: Case) -> Case:
    """An indexer's queries and keys, from the same arrays."""
    q, k, _, keys, _, start_pos = case.args
    arguments = q, k, keys, start_pos, case.kwargs["page_table"]
    options = {"rope": case.kwargs["rope"], "batch": case.kwargs["batch"], "ratio": 4}
    return Case("block_keys", case.label, arguments, options, 1e-3, (block_keys, reference))


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for dtype in FLOATS:
        yield _case(rng, (dtype, dtype), 1, 4, 128)
    yield _case(rng, ("float16", "bfloat16"), 2, 1, 21)
    for dtype in ("float16", "bfloat16"):
        yield _case(rng, (dtype, dtype), 17, 1, 64)
        for dim in (128, 256):
            yield _case(rng, (dtype, dtype), 2, 3, dim)
            yield _case(rng, (dtype, dtype), 17, 256 // dim, dim)
    for tokens in (1, 9):
        yield _case(rng, ("float16", "float16"), tokens, 2, 512)
    yield _sparse(_case(rng, ("float16", "float16"), 2, 12, 256), rng)
    yield _block_keys(_case(rng, ("float16", "float16"), 9, 4, 128))
