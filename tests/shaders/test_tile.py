"""The tile header, through a kernel that makes each of its calls once."""

import functools

import numpy as np
import pytest

from metalrt._dtypes import DTYPES
from metalrt._shading import files
from tests.support.arrays import FLOATS, assert_close, cast, normal

KERNEL = """
struct Memory {
    uint4 rows[2 * TILE * (TILE * sizeof(T) / 16 + 1)];
    TileProbe probe;
};

kernel void products(const device T *factors [[buffer(0)]], device float *results [[buffer(1)]],
                     uint lane [[thread_index_in_simdgroup]]) {
    threadgroup Memory memory;
    const Place at = {uint3(0u), lane, lane, 0u, 32u};
    Tiles<T, MATRIX> tiles;
    tiles.start(memory.probe, at);

    const int stride = TILE + 16 / int(sizeof(T));
    threadgroup T *a = (threadgroup T *)memory.rows;
    threadgroup T *b = a + TILE * stride;
    for (int i = int(lane); i < 2 * TILE * TILE; i += 32)
        a[i / TILE * stride + i % TILE] = factors[i];
    threadgroup_barrier(mem_flags::mem_threadgroup);

    Tile tile[5] = {zero_tile(), zero_tile(), zero_tile(), zero_tile()};
    tiles.multiply_add(tile[0], tiles.left(a, stride), tiles.right(b, stride));
    tiles.multiply_add(tile[1], tiles.left(a, stride), tiles.right_transposed(b, stride));
    tile[2] = tile[1];
    tiles.multiply_add(tile[2], tiles.left(tile[0]), tiles.right(b, stride));
    tile[3] = tiles.row_sums(tile[0]);
    tile[4] = tiles.row_maxima(tile[0]);
    for (int n = 0; n < 5; ++n)
        for (int i = 0; i < 8; ++i)
            results[(n * TILE + tiles.row(i)) * TILE + tiles.column(i)] = tile[n].e[i];
}
"""


@functools.cache
def pipeline(gpu, dtype, matrix):
    choice = f"typedef {DTYPES[dtype].shader_type} T;\n#define MATRIX {str(matrix).lower()}\n"
    return gpu.compile(files.expanded("common/tile.h") + choice + KERNEL).pipeline("products")


def products(gpu, factors, matrix):
    """A B, A B^T, A B^T + (A B) B, and the row sums and maxima of A B."""
    results = gpu.array(np.full((5, 16, 16), np.nan, np.float32))
    kernel = pipeline(gpu, factors.dtype.name, matrix)
    with gpu.encoder() as encoder:
        encoder.dispatch(kernel, [gpu.array(factors), results], groups=(1,), threads=(32,))
    return np.array(results)


@pytest.mark.parametrize("matrix", [True, False], ids=["matrix", "shuffles"])
@pytest.mark.parametrize("dtype", FLOATS)
class TestTiles:
    def test_small_integers_are_exact(self, gpu, rng, dtype, matrix):
        a, b = factors = rng.integers(-3, 4, (2, 16, 16))
        sums = np.broadcast_to((a @ b).sum(1, keepdims=True), (16, 16))
        maxima = np.broadcast_to((a @ b).max(1, keepdims=True), (16, 16))
        expected = [a @ b, a @ b.T, a @ b.T + a @ b @ b, sums, maxima]
        np.testing.assert_array_equal(products(gpu, cast(factors, dtype), matrix), expected)

    def test_products_have_float32_accuracy(self, gpu, rng, dtype, matrix):
        factors = normal(rng, (2, 16, 16), dtype)
        a, b = factors.astype(np.float64)
        results = products(gpu, factors, matrix)
        assert_close(results[:2], np.stack([a @ b, a @ b.T]), 2e-7)
        # Only here may a float32 tile be rounded to the operands' type.
        assert_close(results[2], a @ b.T + a @ b @ b, 3e-7 if dtype == "float32" else 3e-3)

    def test_infinity_and_nan_stay_in_their_rows(self, gpu, rng, dtype, matrix):
        factors = cast(rng.uniform(1, 2, (2, 16, 16)), dtype)
        factors[0, 2, 5], factors[0, 7, 0], factors[0, 12, 9] = np.inf, -np.inf, np.nan
        a, b = factors.astype(np.float64)
        assert_close(products(gpu, factors, matrix)[0], (a[:, :, None] * b).sum(1), 2e-7)
