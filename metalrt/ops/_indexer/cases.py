"""Sample calls of the indexer, which between them reach each of its kernels."""

from collections.abc import Iterator

import numpy as np

from metalrt._batch import Batch
from metalrt._cases import Case
from metalrt._dtypes import FLOATS, to_numpy


def cases() -> Iterator[Case]:
    rng = np.random.default_rng(0)

    def whole(dtype: str, *shape: int) -> np.ndarray:
        """Small integers, whose scores are exact, so that every device must rank them alike."""
        return rng.integers(-4, 5, shape).astype(to_numpy(dtype))

    for dtype in FLOATS:
        args = whole(dtype, 1, 2, 20, 128), whole(dtype, 1, 150, 128), whole(dtype, 1, 2, 20)
        causal = {"k": 40, "start_pos": 558, "ratio": 4, "offset": 128}
        yield Case("indexer_topk", dtype, args, causal)

    table = np.array([[2, 0, 7], [1, -1, 3]], np.int32)
    paged = {"page_table": table, "start_pos": np.array([40, 45], np.int32)}
    for label, q_dtype, dim in (
        ("odd rows", "bfloat16", 21),
        ("mixed types", "float32", 24),
        ("long keys", "bfloat16", 260),
    ):
        args = whole(q_dtype, 2, 2, 3, dim), whole("bfloat16", 4, 16, dim), whole(q_dtype, 2, 2, 3)
        yield Case("indexer_scores", f"paged, {label}", args, paged)

    args = whole("float16", 1, 5, 4, 256), whole("float16", 4, 16, 256), whole("float16", 1, 5, 4)
    batch = Batch(offsets=np.array([0, 3, 4], np.int32), slots=np.array([1, 0], np.int32))
    yield Case("indexer_topk", "packed", args, {**paged, "k": 8, "ratio": 2, "batch": batch})

    shapes = (1, 1, 16, 128), (1, 70, 128), (1, 1, 16)
    drawn = tuple(rng.standard_normal(shape, np.float32) for shape in shapes)
    yield Case("indexer_scores", "float32 accuracy", drawn)
