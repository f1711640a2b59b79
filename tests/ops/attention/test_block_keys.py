"""The private op that feeds Qwen4's indexer."""

import numpy as np
import pytest

from metalrt import Batch
from metalrt.ops._attention import reference
from metalrt.ops._attention.block_keys import block_keys
from tests.ops.attention.support import ints, rope
from tests.support.arrays import assert_close, normal

TABLE = np.array([[3, 0, 5], [1, 4, 2]], np.int32)
BATCHES = {
    "rows": ((3, 9), {"slots": ints(1, -1, 0)}),
    "steps": ((3, 1), {"slots": ints(1, -1, 0), "keep": ints(0, 0, 0)}),
    "packed": ((1, 30), {"offsets": ints(2, 15, 17, 28), "slots": ints(1, -1, 0)}),
}


@pytest.mark.parametrize("kind", BATCHES)
@pytest.mark.parametrize(
    ("dim", "turned", "ratio", "dtype"), [(256, 32, 4, "float16"), (22, 3, 2, "float32")]
)
def test_queries_and_the_keys_of_finished_blocks(put, rng, kind, dim, turned, ratio, dtype):
    shape, fields = BATCHES[kind]
    heads, keys = normal(rng, (*shape, 6, dim)), normal(rng, (6, 4, 1, dim), dtype)
    arrays = heads[:, :, :5], heads[:, :, 5:], keys, ints(7, 0, 10), TABLE
    options = {"rope": rope(rng, dim, turned, scale=1.2), "ratio": ratio, "batch": Batch(**fields)}
    placed, before = put(arrays), keys.copy()
    queries = block_keys(*placed, **put(options))
    tolerance = 1e-3 if dtype == "float16" else 1e-5
    assert_close(queries, reference.block_keys(*arrays, **options), tolerance)
    assert_close(placed[2], keys, tolerance)
    assert not np.array_equal(keys, before)
