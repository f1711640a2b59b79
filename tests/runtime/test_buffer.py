import gc

import numpy as np
import pytest

import metalrt
from metalrt import _dtypes
from tests.support.arrays import assert_same_bits, cast
from tests.support.layouts import relaid

STORAGES = ("shared", "private")


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("dtype", _dtypes.NAMES)
def test_data_survives_the_round_trip(dev, dtype, storage):
    data = cast(np.arange(30).reshape(2, 3, 5), dtype)
    x = dev.array(data, storage=storage)
    assert (x.shape, x.strides, x.dtype) == (data.shape, data.strides, data.dtype)
    assert (x.ndim, x.size, x.nbytes, len(x)) == (3, 30, data.nbytes, 2)
    assert (x.device, x.storage) == (dev, storage)
    assert_same_bits(x, data)


@pytest.mark.parametrize("storage", STORAGES)
def test_zeros_clears_a_recycled_block(dev, storage):
    dev.array(np.ones(1000, np.float32), storage=storage)
    dev.synchronize()
    assert not np.array(dev.zeros(1000, storage=storage)).any()


def test_a_new_device_makes_an_empty_buffer(dev):
    assert metalrt.Device(dev.kind).zeros((0, 3)).tolist() == []


def test_python_numbers_become_32_bits(dev):
    assert dev.array([1.5, 2]).dtype == np.float32
    assert dev.array([[1], [2]]).dtype == np.int32
    assert dev.array(np.arange(3), "uint8").numpy().tolist() == [0, 1, 2]
    assert dev.array(2.5).numpy() == 2.5


def test_numpy_is_a_writable_view_and_array_is_a_copy(dev):
    x = dev.zeros((2, 3))
    copy = np.array(x)
    x.numpy()[1] = 7
    assert x[1].numpy().tolist() == [7, 7, 7]
    assert not copy.any()
    assert np.shares_memory(np.asarray(x), x.numpy())


def test_private_storage_has_no_view(dev):
    x = dev.zeros(4, storage="private")
    for view in (x.numpy, lambda: np.array(x, copy=False)):
        with pytest.raises(ValueError, match="private"):
            view()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[-1, 2, 3, ...],
        lambda x: x[:, ::-2, None, 1:],
        lambda x: x[..., np.int64(2)],
        lambda x: x[5:],
        lambda x: x.reshape(-1, 4),
        lambda x: x[:, 1].reshape((2, 2, 2)),
        lambda x: x.swapaxes(0, -1)[1:],
    ],
)
def test_views_match_numpy(dev, view):
    data = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    for storage in STORAGES:
        result = view(dev.array(data, storage=storage))
        assert result.strides == view(data).strides or not result.size
        np.testing.assert_array_equal(np.array(result), view(data), strict=True)


@pytest.mark.parametrize(
    ("view", "error"),
    [
        (lambda x: x[2], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[[0, 1]], TypeError),
        (lambda x: x[True], TypeError),
        (lambda x: x[np.array([0])], TypeError),
        (lambda x: x[(None,) * 7], ValueError),
        (lambda x: x.reshape(5), ValueError),
        (lambda x: x.swapaxes(0, 1).reshape(6), ValueError),
        (lambda x: x.swapaxes(0, 2), ValueError),
        (lambda x: len(x[0, 0]), TypeError),
    ],
)
def test_what_is_no_view_is_refused(dev, view, error):
    with pytest.raises(error):
        view(dev.zeros((2, 3)))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda dev: dev.empty((2, -1)), ValueError, "negative"),
        (lambda dev: dev.empty(2.5), TypeError, "shape"),
        (lambda dev: dev.empty((1,) * 9), ValueError, "8 axes"),
        (lambda dev: dev.empty((2**40, 2**40)), ValueError, "fit in memory"),
        (lambda dev: dev.empty((0, 2**40, 2**40)), ValueError, "fit in memory"),
        (lambda dev: dev.empty(2**70), ValueError, "fit in memory"),
        (lambda dev: dev.zeros(2**48), metalrt.AllocationError, "limit"),
        (lambda dev: dev.empty(2, "float64"), TypeError, "dtype"),
        (lambda dev: dev.empty(2, ">f4"), TypeError, "dtype"),
        (lambda dev: dev.empty(2, storage="managed"), ValueError, "storage"),
        (lambda dev: dev.array(np.zeros(2)), TypeError, "pass dtype="),
        (lambda dev: dev.array(["a"]), TypeError, "numbers"),
        (lambda dev: dev.array([2**31]), ValueError, "fit int32"),
        (lambda dev: dev.array([0.5], "int32"), TypeError, "integers"),
        (lambda dev: dev.wrap([1.0]), TypeError, "DLPack"),
        (lambda dev: metalrt.Buffer(), TypeError, "use Device.empty"),
    ],
)
def test_a_refused_buffer_leaves_the_device_usable(dev, make, error, words):
    with pytest.raises(error, match=words):
        make(dev)
    assert np.array(dev.array([1, 2], storage="private")).tolist() == [1, 2]


def test_a_view_outlives_its_buffer(dev):
    view = dev.array(np.arange(1000, dtype=np.int32))[10:].numpy()
    gc.collect(0)
    others = [dev.zeros(1000, "int32") for _ in range(8)]
    assert view.tolist() == list(range(10, 1000))
    assert not any(np.shares_memory(view, other.numpy()) for other in others)


def test_the_pool_reuses_a_block_once_nothing_holds_it(dev):
    before = dev.counters.live_bytes
    x = dev.empty(100_000)
    address = x.numpy().ctypes.data
    assert 400_000 <= dev.counters.live_bytes - before <= 500_000
    del x
    assert dev.counters.live_bytes <= before
    assert dev.empty(99_999).numpy().ctypes.data == address


def test_reusing_one_block_does_not_push_the_others_out_of_the_pool():
    dev = metalrt.Device("cpu")
    dev.empty(48 << 20, "uint8").numpy()[0] = 7  # so large that a new one would be zero pages
    for _ in range(200):
        dev.empty(33 << 20, "uint8")  # less than its size class holds
    assert dev.empty(48 << 20, "uint8")[0] == 7


def test_wrapping_a_view_of_a_buffer_shares_its_memory(dev):
    x = dev.zeros((4, 4))
    dev.wrap(x.numpy()[1:3, ::-1]).copy_from([1, 2, 3, 4])
    assert x.numpy()[2].tolist() == [4, 3, 2, 1]


def test_the_cpu_wraps_any_array():
    data = np.arange(12, dtype=np.float32).reshape(3, 4)[::-1, 1:]
    wrapped = metalrt.device("cpu").wrap(data)
    wrapped[0].copy_from(-1)
    assert data[0].tolist() == [-1, -1, -1]
    data.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        metalrt.device("cpu").wrap(data).copy_from(0)


def test_a_gpu_says_why_it_cannot_wrap_an_array(gpu):
    with pytest.raises(ValueError, match="page"):
        gpu.wrap(np.zeros(100, np.float32)[1:])


def test_copies_between_any_layouts(dev, put, rng):
    for _ in range(40):
        shape = tuple(rng.choice([0, 1, 2, 3, 4, 16], rng.integers(5), p=[0.02, *[0.196] * 5]))
        data = cast(rng.integers(0, 200, shape), rng.choice(_dtypes.NAMES))
        target = put(relaid(rng, np.zeros_like(data), written=True))
        target.copy_from(put(relaid(rng, data)))
        assert_same_bits(target, data)


def test_copy_from_takes_a_snapshot_and_broadcasts(dev):
    data, x = np.array([1.0, 2.0]), dev.zeros((2, 2), "float16")
    x.copy_from(data)
    data[:] = 9
    assert x.numpy().tolist() == [[1, 2], [1, 2]]


def test_an_overlapping_copy_reads_before_it_writes(dev):
    x = dev.array(np.arange(1000, dtype=np.int32))
    x[1:].copy_from(x[:-1])
    assert x.numpy().tolist() == [0, *range(999)]


def test_bad_copies_are_refused(dev):
    x = dev.zeros(4)
    with pytest.raises(ValueError, match=r"copy_from: data must broadcast to shape \[4\]"):
        x.copy_from([1, 2])
    with pytest.raises(TypeError, match="copy_from: data must be float32"):
        x.copy_from(dev.zeros(4, "int32"))
    with pytest.raises(ValueError, match="copy_from: data must be on"):
        x.copy_from(metalrt.Device("cpu").zeros(4))
