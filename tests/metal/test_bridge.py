"""What the bridge asks of Metal, as the stand-in sees it."""

import ctypes
import gc
import mmap

import numpy as np
import pytest

import metalrt
from tests.metal import standin
from tests.metal.kernel import SOURCE, increment
from tests.metal.standin import toolchain

pytestmark = pytest.mark.standin

PAGE = 16384


@pytest.fixture
def metal():
    return metalrt.Device("metal")


def made_since(before):
    now = standin.counters()
    return [now[name] - before[name] for name in ("command_buffers", "encoders", "barriers")]


def test_calls_share_one_encoder_and_only_dependent_ones_get_a_barrier(metal):
    x, y = metal.zeros(32, "int32"), metal.zeros(32, "int32")
    before = standin.counters()
    for buffer in (x, y, x, y):
        increment(metal, buffer)
    metal.synchronize()
    assert made_since(before) == [1, 1, 1]
    assert (x.numpy() == 2).all() and (y.numpy() == 2).all()


def _counting(dev, dispatches):
    x, pipeline = dev.zeros(1, "int32"), dev.compile(SOURCE).pipeline("increment")
    with dev.capture() as graph, dev.encoder() as encoder:
        for _ in range(dispatches):
            encoder.dispatch(pipeline, [x], groups=1, threads=1)
    return graph, x


@pytest.mark.parametrize(("dispatches", "parts"), [(64, 1), (65, 2), (600, 4), (9000, 31)])
def test_a_replay_goes_in_parts_under_one_ticket(metal, dispatches, parts):
    graph, x = _counting(metal, dispatches)
    view, before = x.numpy(), standin.counters()
    ticket = graph.replay()
    assert made_since(before) == [parts, parts, dispatches - parts]
    assert (standin.counters() - before)["bindings"] == parts
    ticket.wait()
    assert view[0] == dispatches


def test_a_failure_of_any_part_is_raised(metal):
    x, pipeline = metal.zeros(64, "int32"), metal.compile(SOURCE).pipeline("increment")
    with metal.capture() as graph, metal.encoder() as encoder:
        for threads in [128] + [1] * 99:
            encoder.dispatch(pipeline, [x], groups=1, threads=threads)
    with pytest.raises(metalrt.ExecutionError, match="out of bounds"):
        graph.replay().wait()


def test_heavy_work_is_cut_into_more_command_buffers(metal):
    source, target = (metal.empty(40 << 20, "uint8") for _ in range(2))
    with metal.capture() as graph:
        for _ in range(6):
            target.copy_from(source)
    before = standin.counters()
    with standin.playing(fail_command_buffers=True):  # so that the simulator is spared it
        graph.replay()
        assert made_since(before)[0] == 3
        for _ in range(6):
            target.copy_from(source)
        assert made_since(before)[0] == 6
    with pytest.raises(metalrt.ExecutionError):
        metal.synchronize()


def test_submitted_work_waits_for_a_wait(metal):
    x = metal.zeros(32, "int32")
    view = x.numpy()
    increment(metal, x)
    metal.flush()
    assert not view.any()
    metal.synchronize()
    assert view.all()


def test_a_device_leaves_no_object_behind():
    def use_a_device():
        dev = metalrt.Device("metal")
        x = dev.array(np.arange(64, dtype=np.float32).reshape(2, 32), storage="private")
        with dev.capture() as graph:
            metalrt.ops.topk(x, 4)
        graph.replay()
        graph.profile()
        with pytest.raises(metalrt.CompileError):
            dev.compile("not a shader").pipeline("absent")
        increment(dev, dev.zeros(32, "int32"))  # left in the open command buffer
        assert standin.live_objects() - before

    gc.collect()
    before = standin.live_objects()
    use_a_device()
    gc.collect()
    assert not standin.live_objects() - before


def test_weights_take_their_own_size_and_stay_resident_up_to_the_working_set():
    gc.collect()
    size, before = (1 << 20) + PAGE, standin.counters()["resident_bytes"]
    with standin.playing(working_set=8 * size):
        dev = metalrt.Device("metal")
    dev.empty(3 * size // 4, "uint8")  # spare, until its room is needed
    weights = [dev.empty(size, "uint8", storage=s) for s in ("shared", "private") * 4]
    assert standin.counters()["resident_bytes"] - before == dev.counters.live_bytes == 8 * size
    with pytest.raises(metalrt.AllocationError, match=f"{8 * size} of its {8 * size} are in use"):
        dev.empty(1)
    weights.pop()
    dev.empty(1)


def test_two_handles_of_a_private_buffer_are_ordered(metal):
    class Producer:
        def __getattr__(self, name):
            return getattr(x, name)

    x, other = (metal.zeros(32, "int32", storage="private") for _ in range(2))
    twin, before = metal.wrap(Producer()), metal.counters.barriers
    for buffer in (x, other, twin):
        increment(metal, buffer)
    assert metal.counters.barriers - before == 1
    assert (np.array(x) == 2).all()


def test_whole_pages_are_wrapped_and_anything_else_is_explained(metal):
    region = np.frombuffer(mmap.mmap(-1, 2 * PAGE), np.uint8)
    page = region[-region.ctypes.data % PAGE :][:PAGE].view(np.int32)
    increment(metal, metal.wrap(page)[:32])
    metal.synchronize()
    assert page.sum() == 32
    for part, cause in ((page[4:], "start 16"), (page[:-4], "end 16368")):
        with pytest.raises(ValueError, match=f"whole 16384-byte pages.* {cause} bytes into"):
            metal.wrap(part)


@pytest.mark.parametrize(
    ("options", "size", "reason"),
    [
        ({"other_gpu": True}, 64, "another GPU"),
        ({"storage": "managed"}, 64, "shared or private"),
        ({}, 65, "has 64 bytes, but needs 65"),
    ],
)
def test_a_foreign_buffer_that_cannot_be_used_is_explained(options, size, reason):
    library = ctypes.CDLL(str(toolchain.metalrt_folder() / "lib" / "libmetalrt.so"))
    library.mrt_last_error.restype = ctypes.c_char_p
    metal_kind = native_handle = 1
    device, buffer = ctypes.c_void_p(), ctypes.c_void_p()
    assert library.mrt_device_open(metal_kind, 0, ctypes.byref(device)) == 0
    with standin.foreign_buffer(64, **options) as handle:
        memory = (ctypes.c_void_p(handle), ctypes.c_size_t(size))
        assert library.mrt_buffer_wrap(device, native_handle, *memory, ctypes.byref(buffer))
    assert reason in library.mrt_last_error().decode()
    library.mrt_device_release(device)


@pytest.mark.parametrize(
    ("bytes_given", "reason"),
    [
        (None, "takes 1 arguments, got 0"),
        (slice(2, 64), "aligned to 4 bytes"),
        (b"ab", "at least 4 bytes"),
        (b"abcd", "is written, so it must be a buffer"),
    ],
)
def test_an_argument_that_would_fault_the_gpu_is_refused(metal, bytes_given, reason):
    pipeline = metal.compile(SOURCE).pipeline("increment")
    if isinstance(bytes_given, slice):
        bytes_given = metal.zeros(64, "uint8")[bytes_given]
    arguments = [] if bytes_given is None else [bytes_given]
    with metal.encoder() as encoder, pytest.raises(ValueError, match=reason):
        encoder.dispatch(pipeline, arguments, groups=(1,), threads=(1,))


def test_a_store_out_of_bounds_fails_the_command_buffer(metal):
    pipeline = metal.compile(SOURCE).pipeline("increment")
    with metal.encoder() as encoder:
        encoder.dispatch(pipeline, [metal.zeros(1024, "int32")], groups=(33,), threads=(32,))
    with pytest.raises(metalrt.ExecutionError, match=r"increment.*out of bounds"):
        metal.synchronize()


def test_too_much_threadgroup_memory_is_refused(metal):
    source = SOURCE.replace("x[i] += 1;", "threadgroup int t[8200]; t[i] = 1; x[i] = t[i];")
    with pytest.raises(metalrt.CompileError, match="32768"):
        metal.compile(source).pipeline("increment")
