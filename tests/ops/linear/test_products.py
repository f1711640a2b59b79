import numpy as np
import pytest

from metalrt import ops, reference
from tests.ops.linear.matrices import FORMATS, matrix
from tests.support.arrays import FLOATS, assert_close, assert_same_bits, get, normal

REGIMES = (1, 5, 35)


def bound(format):
    """For activations that are rounded."""
    return 1e-5 if format == "F32" else 1e-2


def whole_numbers(rng, shape):
    """Activations that lose nothing as bfloat16, nor as 8 bits in blocks of 32."""
    x = rng.integers(-127, 128, shape).astype(np.float32)
    x[..., ::32] = rng.choice([-127, 127], x[..., ::32].shape)
    return x


def assert_exact_product(y, x, values, format):
    """Nothing may be rounded, but the weights that NVIDIA's matrix units get."""
    rounds = y.device.kind == "cuda" and len(x) > 16 and format not in ("F32", "BF16")
    assert_close(y, reference.linear(x, values), 5e-3 if rounds else 1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(put, rng, format):
    weight, values = matrix(rng, format, (33, 512), put.dev)
    for rows in REGIMES:
        x = whole_numbers(rng, (rows, 512))
        assert_exact_product(ops.linear(put(x), weight), x, values, format)
    tokens = np.array([32, 0, 21], np.int32)
    assert_close(ops.embedding(put(tokens), weight), values[tokens], 1e-7)


@pytest.mark.parametrize("rows", [1, 2, 16, 17, 131])
@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("Q4_0", (33, 576)),
        ("Q4_0", (70, 32)),
        ("F32", (1, 577)),
        ("F32", (49, 1)),
        ("BF16", (33, 70)),
    ],
)
def test_sizes_that_no_tile_divides(put, rng, rows, format, shape):
    (weight, values), (up, up_values) = (
        matrix(rng, format, shape, put.dev),
        matrix(rng, format, shape, put.dev),
    )
    x = whole_numbers(rng, (rows, shape[1]))
    y = ops.linear(put(x), weight, out=put.poisoned((rows, shape[0])))
    assert_exact_product(y, x, values, format)
    x = normal(rng, (rows, shape[1]))
    y = ops.swiglu(put(x), weight, up, out=put.poisoned((rows, shape[0])))
    assert_close(y, reference.swiglu(x, values, up_values), 2 * bound(format))


@pytest.mark.parametrize("rows", REGIMES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_fused_terms_in_any_dtype_and_layout(put, rng, rows, dtype):
    weight, values = matrix(rng, "Q4_0", (37, 96), put.dev)
    x = normal(rng, (2, rows, 100), dtype, 30)[:1, :, 1:97]
    terms = {
        "bias": normal(rng, 74, "float16")[::2],
        "residual": normal(rng, (1, 37, rows), "bfloat16").swapaxes(1, 2),
        "norm": normal(rng, 192, dtype)[::2],
    }
    out = put.poisoned((1, 37, rows), dtype).swapaxes(1, 2)
    assert ops.linear(put(x), weight, **put(terms), eps=500, out=out) is out
    assert_close(out, reference.linear(x, values, **terms, eps=500), 1e-2)


def test_more_rows_than_a_pass_takes(put, rng):
    (weight, values), x = matrix(rng, "F32", (5, 8), put.dev), normal(rng, (1031, 8))
    assert_close(ops.linear(put(x), weight), reference.linear(x, values), 1e-5)


def test_leading_axes_that_do_not_merge(put, rng):
    weight, values = matrix(rng, "F32", (5, 8), put.dev)
    x, residual = normal(rng, (8, 3, 2)).T[:, ::-1], normal(rng, (2, 4, 5))[:, 1:]
    placed = put(residual)
    ops.linear(put(x), weight, residual=placed, out=placed)
    assert_close(placed, reference.linear(x, values, residual=residual), 1e-5)
    assert_close(ops.linear(put(x[0, 0]), weight), values @ x[0, 0], 1e-5)
    assert ops.linear(put(x[:, :0]), weight).shape == (2, 0, 5)


@pytest.mark.parametrize("rows", REGIMES)
def test_out_may_be_the_residual(put, rng, rows):
    weight, _ = matrix(rng, "Q4_0", (40, 64), put.dev)
    x, residual = put((normal(rng, (rows, 64)), normal(rng, (rows, 40))))
    apart = ops.linear(x, weight, residual=residual)
    ops.linear(x, weight, residual=residual[:], out=residual)
    assert_same_bits(residual, apart)


@pytest.mark.parametrize("rows", REGIMES)
def test_a_joined_weight_of_many_parts(put, rng, rows):
    formats = ["Q4_K", "F32", "Q8_0", "Q6_K", "Q4_K"] * 2
    weights, values = zip(
        *[matrix(rng, f, (3 + 5 * i, 256), put.dev) for i, f in enumerate(formats)], strict=True
    )
    x, bias, norm = normal(rng, (rows, 256)), normal(rng, 255), normal(rng, 256)
    y = ops.linear(put(x), ops.Weight.join(weights), bias=put(bias), norm=put(norm))
    assert_close(y, reference.linear(x, np.concatenate(values), bias=bias, norm=norm), 1e-2)


@pytest.mark.parametrize("rows", REGIMES)
def test_swiglu_of_two_types_after_a_norm(put, rng, rows):
    (gate, gates), (up, ups) = (
        matrix(rng, "Q4_K", (40, 256), put.dev),
        matrix(rng, "BF16", (40, 256), put.dev),
    )
    x, norm = normal(rng, (rows, 256), scale=9), normal(rng, 256)
    y = ops.swiglu(put(x), gate, up, norm=put(norm))
    assert_close(y, reference.swiglu(x, gates, ups, norm=norm), 2e-2)


@pytest.mark.parametrize("rows", [1, 19, 70])
@pytest.mark.parametrize("hidden", [96, 512])
def test_mlp_has_the_bits_of_its_two_products(put, rng, rows, hidden):
    """With 512, whole steps, a GPU's first product lays its results out for the second."""
    shapes = (hidden, 64), (hidden, 64), (64, hidden)
    gate, up, down = (matrix(rng, "Q4_0", shape, put.dev)[0] for shape in shapes)
    given, gain = normal(rng, (rows, 64)), normal(rng, 64)
    x, norm = put(given), put(gain)
    apart = np.array(ops.linear(ops.swiglu(x, gate, up, norm=norm), down, residual=x))
    ops.mlp(x, gate, up, down, residual=x, norm=norm, out=x)
    np.testing.assert_array_equal(x, apart)
    assert_close(x, reference.mlp(given, gate, up, down, residual=given, norm=gain), 2e-2)


@pytest.mark.parametrize("rows", REGIMES)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "clamped_silu"])
@pytest.mark.parametrize("format", ["F32", "Q4_0"])
def test_each_activation_with_biases(put, rng, rows, activation, format):
    gate, up = (matrix(rng, format, (37, 64), put.dev)[0] for _ in range(2))
    x, biases = normal(rng, (rows, 64), scale=9), (normal(rng, 74)[::2], normal(rng, 37, "float16"))
    terms = {"activation": activation, "limit": 1.0, "biases": biases, "norm": normal(rng, 64)}
    y = ops.swiglu(put(x), gate, up, **put(terms))
    assert_close(y, reference.swiglu(x, gate, up, **terms), 2 * bound(format))


@pytest.mark.parametrize("rows", REGIMES)
@pytest.mark.parametrize("format", ["Q4_K", "F16"])
def test_large_and_small_activations(put, rng, rows, format):
    weight, values = matrix(rng, format, (33, 256), put.dev)
    spiked = normal(rng, (rows, 256))
    spiked[:, 7] = 1e5
    for x in (spiked, normal(rng, (rows, 256), scale=1e-9), np.zeros((rows, 256), np.float32)):
        assert_close(ops.linear(put(x), weight), reference.linear(x, values), 1e-2)


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q8_0", "MLX6/32/float16", "MLX8/32/float16"])
def test_the_largest_codes_do_not_overflow(put, format):
    if format.startswith("MLX"):
        bits, one = int(format[3]), np.ones((2, 1), np.float16)
        data = np.repeat(np.array([[0], [2**32 - 1]], np.uint32), bits, axis=1)
        weight = ops.Weight.from_mlx(data, one, one, bits=bits, device=put.dev)
    else:
        blocks = np.repeat(np.array([[0x80], [0xFF]], np.uint8), 2 + 4 * int(format[1]), axis=1)
        blocks[:, :2] = np.ones(1, np.float16).view(np.uint8)
        weight = ops.Weight.from_gguf(blocks, format, device=put.dev)
    x = np.repeat(np.array([[1], [-1]], np.float32), 32, axis=1)
    assert_close(ops.linear(put(x), weight), reference.linear(x, weight), 1e-3)


@pytest.mark.parametrize("rows", [5, 35])
@pytest.mark.parametrize("format", ["Q4_K", "BF16"])
def test_a_row_depends_on_neither_its_neighbours_nor_its_place(put, rng, rows, format):
    weight, norm = matrix(rng, format, (33, 256), put.dev)[0], put(normal(rng, 256))
    first, second = normal(rng, (rows, 256)), normal(rng, (rows, 256), scale=1e6)
    second[-1], second[0, 3], second[1, 200] = first[0], np.nan, np.inf
    for call in (
        lambda x: ops.linear(x, weight),
        lambda x: ops.swiglu(x, weight, weight, norm=norm),
    ):
        before, after = get(call(put(first))), get(call(put(second)))
        assert_same_bits(before[0], after[-1])
        assert np.isnan(after[0]).all()
        assert not np.isfinite(after[1]).any()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_embedding_gives_zeros_for_a_token_out_of_range(put, rng, dtype):
    table, values = matrix(rng, "F16", (19, 45), put.dev)
    limits = np.iinfo(dtype)
    tokens = np.array([[18, 19, -1], [limits.max, limits.min + 2, 4]], dtype).T
    out = put.poisoned((45, 2, 3)).swapaxes(0, 2)
    ops.embedding(put(tokens), table, out=out)
    assert_close(out, reference.embedding(tokens, values), 0)
    assert np.count_nonzero(get(out).any(axis=-1)) == 2


def test_embedding_takes_numbers_and_lists(dev, rng):
    table, values = matrix(rng, "F16", (19, 45), dev)
    for tokens in (3, [[1, 18], [0, 1]], []):
        assert_close(ops.embedding(tokens, table), values[np.array(tokens, int)], 0)


def test_a_replay_reads_its_inputs_afresh(dev, rng):
    (table, rows), (gate, gates), (down, downs) = (
        matrix(rng, "Q4_0", (64, 64), dev) for _ in range(3)
    )
    token = dev.array([0], "int32")
    with dev.capture() as graph:
        x = ops.embedding(token, table)
        ops.linear(ops.swiglu(x, gate, gate), down, residual=x, out=x)
    for value in (5, 63):
        token.copy_from(value)
        graph.replay()
        row = rows[[value]]
        assert_close(
            x, reference.linear(reference.swiglu(row, gates, gates), downs, residual=row), 1e-2
        )


def test_numpy_arrays_run_on_the_cpu(rng):
    weight, values = matrix(rng, "F32", (3, 4))
    y = ops.linear(ops.embedding(np.array([2]), weight), weight)
    assert isinstance(y, np.ndarray)
    assert_close(y, values[[2]] @ values.T, 1e-6)
