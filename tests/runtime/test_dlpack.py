import ctypes
import gc
import weakref

import numpy as np
import pytest

import metalrt
from metalrt import _dtypes, ops
from tests.metal import standin
from tests.support.arrays import assert_same_bits, cast

VERSIONS = pytest.mark.parametrize("version", [None, (1, 0)], ids=["legacy", "versioned"])


class Producer:
    """Hides an array's type. One of no version knows only the first protocol's arguments."""

    def __init__(self, array, version):
        self.array, self.version = array, version
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, stream=None, **options):
        if options and self.version is None:
            raise TypeError("unexpected keyword argument")
        return self.array.__dlpack__(stream=stream, **options)


class _Tensor(ctypes.Structure):
    """The start of a DLTensor, and so of a legacy capsule's contents."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _tensor_in(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return _Tensor.from_address(pointer(capsule, b"dltensor"))


@VERSIONS
@pytest.mark.parametrize("dtype", _dtypes.NAMES)
@pytest.mark.parametrize("storage", ["shared", "private"])
def test_a_strided_view_goes_out_and_in_without_a_copy(dev, dtype, storage, version):
    data = cast(np.arange(48).reshape(6, 8), dtype)
    x = dev.array(data, storage=storage)
    twin = dev.wrap(Producer(x[4:0:-2, 3:].swapaxes(0, 1), version))
    assert_same_bits(twin, data[4:0:-2, 3:].T)
    twin.copy_from(1)
    data[4:0:-2, 3:] = 1
    assert_same_bits(x, data)


@VERSIONS
def test_numpy_goes_both_ways(version):
    data = np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, 1::2]
    back = np.from_dlpack(Producer(metalrt.device("cpu").wrap(Producer(data, version)), version))
    assert (back.ctypes.data, back.strides) == (data.ctypes.data, data.strides)


def test_torch_goes_both_ways_in_bfloat16():
    import torch

    tensor = torch.arange(24).reshape(4, 6).to(torch.bfloat16)[1:, ::2].T
    buffer = metalrt.device("cpu").wrap(tensor)
    np.testing.assert_array_equal(buffer.numpy().astype(np.float32), tensor.float().numpy())
    back = torch.from_dlpack(buffer)
    assert (back.data_ptr(), back.stride()) == (tensor.data_ptr(), tensor.stride())
    assert back.dtype == torch.bfloat16


@pytest.mark.parametrize("storage", ["shared", "private"])
def test_torch_goes_both_ways_on_cuda(cuda, storage):
    import torch

    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        scores = torch.arange(2000.0, device="cuda").to(torch.bfloat16).reshape(2, -1)[:, 8:200]
        buffer = cuda.wrap(scores)
    values = cuda.empty((2, 3), storage=storage)
    ops.topk(buffer, 3, out=(values, cuda.empty((2, 3), "int32")))
    assert torch.equal(torch.from_dlpack(values), scores.topk(3).values.float())
    assert torch.from_dlpack(buffer).data_ptr() == scores.data_ptr()


def test_an_export_waits_and_can_go_to_the_host(dev):
    x = dev.zeros(4)
    x.copy_from(3)
    view = np.from_dlpack(x, device="cpu", copy=False)
    assert view.tolist() == [3] * 4
    assert np.shares_memory(view, x.numpy())
    assert not np.shares_memory(np.from_dlpack(x, device="cpu", copy=True), view)


def test_a_gpus_private_memory_goes_to_the_host_only_as_a_copy(gpu):
    hidden = gpu.array([1, 2], storage="private")
    assert np.from_dlpack(hidden, device="cpu").tolist() == [1, 2]
    with pytest.raises(BufferError, match="without a copy"):
        np.from_dlpack(hidden, device="cpu", copy=False)


@VERSIONS
def test_an_export_holds_its_memory_and_an_unused_capsule_lets_go(dev, version):
    x = dev.zeros(4)
    alive, capsule = weakref.ref(x), x.__dlpack__(max_version=version)
    del x
    assert alive() is not None
    del capsule
    assert alive() is None


@VERSIONS
def test_the_producer_lives_as_long_as_any_view(version):
    data = np.ones(4, np.float32)
    alive, view = weakref.ref(data), metalrt.device("cpu").wrap(Producer(data, version))[1:].numpy()
    del data
    gc.collect(0)
    assert alive() is not None
    del view
    assert alive() is None


def test_the_producer_lives_until_the_device_has_finished(gpu):
    x = gpu.zeros(4)
    alive = weakref.ref(x)
    gpu.wrap(Producer(x, (1, 0))).copy_from(1)
    del x
    assert alive() is not None
    gpu.synchronize()
    assert alive() is None


def test_read_only_memory_stays_so():
    data = np.ones(4, np.float32)
    data.flags.writeable = False
    buffer = metalrt.device("cpu").wrap(Producer(data, (1, 0)))
    assert not buffer.numpy().flags.writeable
    assert not np.from_dlpack(buffer).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        buffer.__dlpack__()


def test_what_cannot_be_shared_is_refused(dev):
    with pytest.raises(BufferError, match="cannot be exported"):
        dev.zeros(1).__dlpack__(dl_device=(4, 0))
    with pytest.raises(BufferError, match="not aligned"):
        dev.zeros(8)._strided((2,), (6,), 0, "float32").__dlpack__()
    with pytest.raises(TypeError, match="dtype"):
        dev.wrap(Producer(np.zeros(2), (1, 0)))


def test_the_cpu_cannot_reach_a_gpus_memory(gpu):
    with pytest.raises(ValueError, match="cannot reach"):
        metalrt.device("cpu").wrap(gpu.zeros(1, storage="private"))


@pytest.mark.standin
def test_metal_exports_the_buffer_object_and_an_offset():
    x = metalrt.device("metal").zeros((4, 8))
    capsule = x[2, 1::2].__dlpack__()
    tensor = _tensor_in(capsule)
    assert (tuple(tensor.device), tensor.byte_offset, tensor.strides[0]) == ((8, 0), 68, 2)
    assert standin.buffer_memory(tensor.data) == x.numpy().ctypes.data


@pytest.mark.standin
@pytest.mark.parametrize("storage", ["shared", "private"])
def test_metal_imports_another_librarys_buffer(storage):
    dev = metalrt.device("metal")

    class Foreign:
        def __dlpack_device__(self):
            return 8, 0

        def __dlpack__(self, **_):
            capsule = dev.zeros(4, "int32").__dlpack__()
            tensor = _tensor_in(capsule)
            tensor.data, tensor.byte_offset = handle, offset
            return capsule

    with standin.foreign_buffer(64, storage) as handle:
        offset = 48
        wrapped = dev.wrap(Foreign())
        wrapped.copy_from([1, 2, 3, 4])
        dev.synchronize()
        assert wrapped.storage == storage
        assert list((ctypes.c_int32 * 4).from_address(standin.buffer_memory(handle) + 48))[3] == 4
        offset = 52
        with pytest.raises(ValueError, match="64"):
            dev.wrap(Foreign())
