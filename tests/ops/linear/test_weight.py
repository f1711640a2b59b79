import gc
import weakref

import gguf
import numpy as np
import pytest

import metalrt
from metalrt import ops
from metalrt.ops._linear import sources, weight
from tests.ops.linear.matrices import FORMATS, gguf_values, matrix, mlx_arrays, random_blocks
from tests.support.arrays import FLOATS, assert_close, normal

Weight = ops.Weight


@pytest.mark.parametrize("format", FORMATS)
def test_packing_loses_nothing(dev, rng, format):
    for shape in [(1, 256), (33, 768), (3, 17, 512)]:
        packed, values = matrix(rng, format, shape, dev)
        assert packed.shape == shape
        np.testing.assert_array_equal(packed.dequantize(), values, strict=True)


@pytest.mark.parametrize(
    ("format", "width"),
    [("F32", 1), ("F16", 33), ("BF16", 257), ("Q5_1", 32), ("Q8_0", 576), ("MLX3/64/float16", 320)],
)
def test_rows_that_end_within_a_span(dev, rng, format, width):
    packed, values = matrix(rng, format, (18, width), dev)
    np.testing.assert_array_equal(packed.dequantize(), values)


@pytest.mark.parametrize("format", FORMATS)
def test_packing_adds_little(rng, format):
    shape = (32, 512)
    if format in sources.GGUF_TYPES:
        stored = random_blocks(rng, format, shape).nbytes
    else:
        stored = sum(array.nbytes for array in mlx_arrays(rng, format, shape)[0])
    most = {"Q2_K": 1.2, "IQ3_S": 144 / 110}.get(format, 1.1)  # IQ3_S stays within Q4_K's bytes
    assert stored <= matrix(rng, format, shape)[0].nbytes <= most * stored


def test_mxfp4_from_each_container(dev, rng):
    import mlx.core as mx
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = random_blocks(rng, "MXFP4", (255, 32))
    blocks[:, 0], blocks[250:, 1:] = np.arange(255), 0x91  # every scale, and no overflow
    packed = Weight.from_gguf(blocks, "MXFP4", device=dev)
    np.testing.assert_array_equal(packed.dequantize(), gguf_values(blocks, "MXFP4"))

    codes = rng.integers(0, 256, (3, 38, 9, 16), np.uint8)
    scales = rng.integers(110, 140, (3, 38, 9), np.uint8)
    both = convert_moe_packed_tensors(torch.from_numpy(codes), torch.from_numpy(scales))
    up = Weight.from_mxfp4(codes[:, 1::2], scales[:, 1::2], device=dev)
    np.testing.assert_array_equal(up.dequantize(), both.float().numpy().swapaxes(1, 2)[:, 1::2])

    arrays = mx.quantize(mx.array(normal(rng, (2, 5, 288))), mode="mxfp4")
    expected = np.array(mx.dequantize(*arrays, mode="mxfp4").astype(mx.float32))
    packed = Weight.from_mxfp4(*map(np.array, arrays), device=dev)
    np.testing.assert_array_equal(packed.dequantize(), expected)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_what_mlx_quantizes(rng, bits, group):
    import mlx.core as mx

    arrays = mx.quantize(mx.array(normal(rng, (2, 5, 384), "float16")), group, bits)
    data, scales, biases = arrays
    expected = mx.dequantize(
        data, scales.astype(mx.float32), biases.astype(mx.float32), group, bits
    )
    assert_close(Weight.from_mlx(*map(np.array, arrays), bits=bits).dequantize(), expected, 1e-7)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("quantize", [None, "Q8_0", "Q4_0"])
def test_arrays_are_kept_or_rounded_as_gguf_does(dev, rng, dtype, quantize):
    array = normal(rng, (19, 288), dtype)
    array[2, :32], array[3, :32] = 0, np.arange(32) - 15.5
    expected = array.astype(np.float32)
    if quantize:
        blocks = gguf.quants.quantize(expected, gguf.GGMLQuantizationType[quantize])
        expected = gguf_values(blocks, quantize)
    packed = Weight.from_array(array, device=dev, quantize=quantize)
    np.testing.assert_array_equal(packed.dequantize(), expected)


def test_a_nan_survives_rounding():
    array = np.ones((2, 64), np.float32)
    array[0, 5] = np.nan
    values = Weight.from_array(array, quantize="Q4_0").dequantize()
    assert np.isnan(values[0, 5])
    np.testing.assert_array_equal(values[1], 1)


def test_sources_may_lie_anyhow_and_are_let_go(dev, rng):
    blocks = random_blocks(rng, "Q6_K", (4, 40, 256))
    odd = np.frombuffer(b"\0" + blocks.tobytes(), np.uint8)[1:].reshape(blocks.shape)
    views = [
        odd,
        odd[:, 20:],
        odd[::-2, ::3],
        np.broadcast_to(odd[0, 0], (3, 210)),
        np.asfortranarray(odd),
    ]
    for view in views:
        packed = Weight.from_gguf(view, "Q6_K", device=dev)
        np.testing.assert_array_equal(packed.dequantize(), gguf_values(view.copy(), "Q6_K"))
    floats = normal(rng, (40, 9))
    packed, source = Weight.from_array(floats, device=dev), weakref.ref(floats)
    np.testing.assert_array_equal(Weight.from_array(floats.T, device=dev).dequantize(), floats.T)
    del floats
    gc.collect()
    assert source() is None


def test_private_storage_is_filled_in_pieces(dev, rng, monkeypatch):
    packed, values = matrix(rng, "Q4_0", (3, 40, 64), dev)
    monkeypatch.setattr(weight, "_STAGING_BYTES", 1000)
    data = dev.empty(packed.nbytes, "uint8", storage="private")
    blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q4_0)
    assert weight._fill(data, sources.gguf(blocks, "Q4_0")) == packed.nbytes
    filled = Weight._of(data, packed._packing)
    np.testing.assert_array_equal(filled.dequantize(), gguf_values(blocks, "Q4_0"))


def test_join_stacks_any_types(dev, rng):
    shapes = [("Q4_K", 32), ("Q4_K", 5), ("Q4_K", 16), ("F32", 1), ("MLX4/64/bfloat16", 20)]
    weights, values = zip(*[matrix(rng, f, (n, 256), dev) for f, n in shapes], strict=True)
    joined = Weight.join([Weight.join(weights[:2]), *weights[2:]])
    assert (joined.shape, joined.nbytes) == ((74, 256), sum(w.nbytes for w in weights))
    np.testing.assert_array_equal(joined.dequantize(), np.concatenate(values))


def test_packing_during_a_capture_happens_at_once(dev, rng):
    with dev.capture():
        packed, values = matrix(rng, "Q8_0", (3, 32), dev)
        joined = Weight.join([packed, packed])
    np.testing.assert_array_equal(joined.dequantize(), np.concatenate([values, values]))


ONES, BYTES = np.ones((2, 64), np.float32), np.zeros((2, 144), np.uint8)
WORDS = np.zeros((2, 8), np.uint32)


def _joined(*arrays):
    return Weight.join(map(Weight.from_array, arrays))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (Weight, TypeError, "make a Weight with"),
        (lambda: Weight.from_array(np.ones((2, 2))), TypeError, "or bfloat16, got float64"),
        (lambda: Weight.from_array(ONES.astype(">f4")), TypeError, "got >f4"),
        (lambda: Weight.from_array(ONES[0]), ValueError, r"2 axes.*got shape \[64\]"),
        (lambda: Weight.from_array(ONES[:0]), ValueError, "not be empty"),
        (lambda: Weight.from_array(ONES, quantize="Q4_K"), ValueError, "'Q4_0', got 'Q4_K'"),
        (lambda: Weight.from_array(ONES[:, :40], quantize="Q8_0"), ValueError, "multiple of 32"),
        (lambda: Weight.from_array(ONES, device="cpu"), TypeError, "device must be a Device"),
        (lambda: Weight.from_gguf(BYTES, "IQ2_XXS"), ValueError, "type must .* got 'IQ2_XXS'"),
        (lambda: Weight.from_gguf(BYTES, "Q5_K"), ValueError, "whole Q5_K blocks, of 176 bytes"),
        (lambda: Weight.from_gguf(ONES, "F32"), TypeError, "blocks must be uint8"),
        (lambda: Weight.from_mlx(WORDS, ONES[:, :1], ONES[:, :1], bits=7), ValueError, "bits must"),
        (lambda: Weight.from_mlx(WORDS, ONES[:, :4], ONES[:, :4], bits=4), ValueError, "every 32"),
        (lambda: Weight.from_mlx(WORDS, ONES[:1, :1], ONES[:1, :1], bits=4), ValueError, "scales"),
        (lambda: Weight.from_mlx(WORDS, ONES[:, :1], ONES[:, :2], bits=4), ValueError, "biases"),
        (lambda: Weight.from_mlx(WORDS, BYTES, BYTES, bits=4), TypeError, "scales .* got uint8"),
        (lambda: Weight.from_mxfp4(WORDS, BYTES[:, :3]), ValueError, "16 bytes for each"),
        (lambda: Weight.from_mxfp4(WORDS, ONES[:, :2]), TypeError, "scales must be uint8"),
        (_joined, ValueError, "one or more .* got none"),
        (lambda: _joined(ONES, ONES[:, :32]), ValueError, r"equal K, got \[2, 64\], \[2, 32\]"),
        (lambda: _joined(ONES[None]), ValueError, r"matrices \[N, K\]"),
        (lambda: Weight.join([ONES]), TypeError, "must be a Weight, got ndarray"),
    ],
)
def test_bad_sources_are_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_join_refuses_two_devices():
    weights = [Weight.from_array(ONES, device=d) for d in (None, metalrt.Device("cpu"))]
    with pytest.raises(ValueError, match="weights must all be on"):
        Weight.join(weights)
