"""A Buffer as a value: numbers, assignment and casts."""

import itertools

import numpy as np
import pytest

import metalrt
from metalrt import _dtypes, ops
from tests.support.arrays import assert_same_bits, cast


@pytest.mark.parametrize("storage", ["shared", "private"])
def test_one_element_is_a_number(dev, storage):
    tokens = dev.array([7, 0], storage=storage)
    assert tokens[0] == 7 and 7.0 == tokens[:1] and tokens[0] == np.int64(7)  # noqa: SIM300
    assert tokens[0] != 8 and 6 < tokens[0] <= 7 and tokens[0] in (2, 7)
    assert tokens[:1] and not tokens[1:] and not tokens[1]
    assert (int(tokens[0]), float(tokens[:1]), tokens[0].item()) == (7, 7.0, 7)
    assert "abcdefgh"[tokens[0]] == "h"
    assert (tokens == 7).tolist() == [True, False] and tokens.tolist() == [7, 0]
    assert dev.array(1.5, "bfloat16", storage=storage) == 1.5
    with pytest.raises(ValueError, match=r"shape \[2\] is not one number"):
        tokens.item()
    with pytest.raises(metalrt.CaptureError), dev.capture():
        bool(tokens[0])


def test_buffers_compare_by_identity(dev):
    x, y = dev.array([7]), dev.array([7])
    assert x == x and x != y and x != "7" and len({x, y, x}) == 2
    assert dev.zeros(2) and not dev.zeros(0)


def test_assignment_and_copy(dev):
    x = dev.zeros((2, 3), storage="private")
    x[0] = 1
    x[1, ::2] = [2, 3]
    copy = x[:, ::-1].copy()
    x[:, 1] = dev.array([4, 5])
    assert x.tolist() == [[1, 4, 1], [2, 5, 3]]
    assert (copy.tolist(), copy.strides, copy.storage) == ([[1] * 3, [3, 0, 2]], (12, 4), "private")


def test_every_cast_is_numpys(dev, put, rng):
    for source, target in itertools.product(_dtypes.NAMES, repeat=2):
        if source in _dtypes.FLOATS:
            signed = target in _dtypes.FLOATS or target.startswith("int")
            data = cast(rng.uniform(-127 * signed, 127, (7, 43)), source)
        else:
            limits = np.iinfo(source)
            data = rng.integers(limits.min, limits.max, (7, 43), source, endpoint=True)
            data >>= rng.integers(0, limits.bits, data.shape, source)
        floats = data.astype(np.float32) if "bfloat16" in (source, target) else data
        with np.errstate(over="ignore"):
            expected = floats.astype(_dtypes.to_numpy(target))
        assert_same_bits(put(data).astype(target), expected)


def test_a_cast_takes_any_layout_and_any_value(dev):
    x = dev.array([[np.nan, 1e30, -2.9], [np.inf, 3e9, 70000]])
    assert x[::-1].swapaxes(0, 1).astype("int64").tolist() == [[0, 0], [3e9, 0], [70000, -2]]
    np.testing.assert_array_equal(
        x[:, ::2].astype("float16"), [[np.nan, np.half(-2.9)], [np.inf] * 2]
    )
    assert x[:0].astype("int8").shape == (0, 3) and x[0, 2].astype("int8") == -2


def test_a_long_cast_is_shared_out(rng):
    data = rng.standard_normal(100_003, np.float32)
    assert_same_bits(metalrt.device("cpu").wrap(data).astype("float16"), data.astype(np.float16))


def test_masked_elements_are_refused():
    dev, data = metalrt.device("cpu"), np.ma.array(np.arange(4, dtype=np.float32))
    assert ops.topk(data, 1)[1] == 3
    data[3] = np.ma.masked
    for use in (lambda x: ops.topk(x, 1), dev.wrap, dev.array, dev.zeros(4).copy_from):
        with pytest.raises(ValueError, match="no masked elements"):
            use(data)


@pytest.mark.parametrize("dtype", ["int64", "int16"])
def test_a_wrong_dtype_is_told_the_right_one(dtype):
    with pytest.raises(TypeError, match=f"lengths must .*(be|among) int32, got {dtype}"):
        ops.topk(np.zeros((1, 4), np.float32), 1, lengths=np.ones(1, dtype))
