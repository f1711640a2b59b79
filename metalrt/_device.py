"""Devices, and the choice of one."""

import atexit
import contextlib
import ctypes
import operator
import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from metalrt import _dtypes, _transfer
from metalrt._core import buffer
from metalrt._core.buffer import Buffer
from metalrt._core.context import Context
from metalrt._core.encoder import Encoder
from metalrt._core.gpu_queue import GpuQueue
from metalrt._core.graph import Graph
from metalrt._core.queue import CpuQueue
from metalrt._core.sink import outside_capture
from metalrt._errors import CaptureError, CompileError, NoDeviceError
from metalrt._registry import Library, Registry
from metalrt._types import Storage, constructor_shows

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_T = TypeVar("_T")
_KINDS = ("metal", "cuda", "cpu")  # in order of preference
_RAISE_WORKING_SET = (
    "; macOS gives the GPU only a part of the Mac's memory, which "
    "`sudo sysctl iogpu.wired_limit_mb=N` raises"
)


class Counters(NamedTuple):
    """Totals since the device was opened, and the bytes in use now."""

    dispatches: int
    barriers: int
    waits: int
    live_bytes: int
    replays: int


def _open_cuda(index: int) -> Context:
    """Starting the driver is slow and ends the use of fork, so it comes after the other checks."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise NoDeviceError(f"no NVIDIA driver: {error}") from None
    from metalrt._shading.cuda import nvrtc

    nvrtc.check_driver(driver)
    context = Context("cuda", index)
    nvrtc.check_card(context.facts()["architecture"])
    return context


@constructor_shows("kind")
class Device:
    """A processor, with its memory and one queue of work. Get one from `metalrt.device`."""

    def __init__(self, kind: str, _index: int = 0) -> None:
        if kind not in _KINDS:
            raise ValueError(f"the device must be one of {', '.join(_KINDS)}, got {kind!r}")
        try:
            self._context = _open_cuda(_index) if kind == "cuda" else Context(kind, _index)
        except NoDeviceError as error:
            raise NoDeviceError(f"no {kind} device: {error}") from None
        self._registry = Registry(self._context)
        self._queue = (CpuQueue if kind == "cpu" else GpuQueue)(self._context, self)
        self._compiled: set[Hashable] = set()
        _alive.add(self)

    def __repr__(self) -> str:
        return f"<metalrt.Device {self.kind}: {self.name}>"

    @property
    def kind(self) -> str:
        """One of "metal", "cuda" and "cpu"."""
        return self._context.kind

    @property
    def name(self) -> str:
        """The processor's own name, as the system reports it."""
        return self._context.facts()["name"]

    @property
    def architecture(self) -> str:
        """The CPU's instruction set in use, such as "neon" or "avx2", or the GPU's family."""
        return self._context.facts()["architecture"]

    @property
    def counters(self) -> Counters:
        """A snapshot of `dispatches`, `barriers`, `waits`, `replays` and `live_bytes`."""
        queue = self._queue
        return Counters(
            queue.dispatches, queue.barriers, queue.waits, queue.live_bytes(), queue.replays
        )

    @property
    def _memory_advice(self) -> str:
        """A clause for the end of a refusal, on a device whose memory the user can extend."""
        return _RAISE_WORKING_SET if self.kind == "metal" else ""

    def _free_bytes(self) -> int:
        """How much more can be allocated now, given what this and other processes use."""
        return self._queue.free_bytes()

    def empty(
        self,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float32",
        *,
        storage: Storage = "shared",
    ) -> Buffer:
        """An uninitialised Buffer.

        The host cannot view one whose storage is "private". "local" is the memory that the device
        reads fastest: "private" on a discrete card, and "shared" anywhere else.
        """
        try:
            lengths = shape if isinstance(shape, Sequence) else (shape,)
            lengths = tuple(map(operator.index, lengths))
        except TypeError:
            raise TypeError(f"shape must be an int or a sequence of ints, got {shape!r}") from None
        return buffer.empty(self._queue, lengths, _dtypes.name_of(dtype), self._is_private(storage))

    def _is_private(self, storage: Storage) -> bool:
        if storage not in ("shared", "private", "local"):
            raise ValueError(f"storage must be 'shared', 'private' or 'local', got {storage!r}")
        return storage == "private" or (storage == "local" and self.kind == "cuda")

    def zeros(
        self,
        shape: int | Sequence[int],
        dtype: "DTypeLike" = "float32",
        *,
        storage: Storage = "shared",
    ) -> Buffer:
        """A Buffer of zeros. During capture it is filled now, and not by each replay."""
        result = self.empty(shape, dtype, storage=storage)
        if result.storage == "shared":
            result._host_view()[...] = 0
        else:
            outside_capture(result.copy_from, 0)
        return result

    def array(
        self, data: object, dtype: "DTypeLike | None" = None, *, storage: Storage = "shared"
    ) -> Buffer:
        """A contiguous Buffer that holds a copy of `data`. Python numbers are float32 or int32."""
        private = self._is_private(storage)
        name = None if dtype is None else _dtypes.name_of(dtype)
        result = _transfer.snapshot(self, _transfer.host_data("array", data, name))
        return _transfer.duplicate(result, "private") if private else result

    def wrap(self, other: object) -> Buffer:
        """A Buffer over the memory of a NumPy array or a DLPack object. It never copies."""
        if isinstance(other, Buffer) and other.device is self:
            return other
        if isinstance(other, np.ndarray):
            return buffer.wrap_ndarray(self._queue, other)
        from metalrt._core import dlpack

        return dlpack.wrap(self._queue, other)

    def compile(self, source: str) -> Library:
        """Takes Metal Shading Language source; `.pipeline(name)` then builds one of its kernels."""
        if not isinstance(source, str):
            raise TypeError(f"compile: source must be a str, got {type(source).__name__}")
        if self.kind == "cpu":
            raise CompileError("the CPU device runs only the built-in ops; shaders need a GPU")
        return Library(self._context, source)

    def encoder(self) -> Encoder:
        """A context manager whose `dispatch` queues your own kernels."""
        return Encoder(self._queue)

    def capture(self) -> Graph:
        """A context manager that records this thread's work on this device, and runs nothing."""
        return Graph(self._queue)

    def _record(self, work: Callable[[], _T]) -> tuple[Graph, _T]:
        """Captures `work`. Even a Ctrl-C that comes as the capture ends does not leave it open."""
        graph = self.capture()
        try:
            with graph:
                result = work()
        except BaseException as error:
            with contextlib.suppress(CaptureError):  # it has ended already
                graph.__exit__(type(error), error, None)
            raise
        return graph, result

    def _compile_ahead(self, key: Hashable, work: Callable[[], object]) -> None:
        """Compiles the kernels of `work` side by side, unless that was done for this key before.

        Eager ops compile their own kernels, one op after another. So this records `work` and throws
        the graph away. It must change nothing on the host.
        """
        if self.kind != "cpu" and key not in self._compiled:
            self._record(work)
            self._compiled.add(key)

    def flush(self) -> None:
        """Submits the queued work, without waiting for it."""
        self._queue.flush()

    def synchronize(self) -> None:
        """Submits the queued work and waits for it. Raises ExecutionError if any of it failed."""
        self._queue.synchronize()

    # For the core, which cannot import what is built on it.
    _copy = staticmethod(_transfer.copy_into)
    _converted = staticmethod(_transfer.converted)
    _duplicate = staticmethod(_transfer.duplicate)


_alive: "weakref.WeakSet[Device]" = weakref.WeakSet()
_opened: dict[tuple[str, int], Device] = {}


def open_device(kind: str, index: int = 0) -> Device:
    """The one shared Device of a kind and number."""
    return _opened.get((kind, index)) or _opened.setdefault((kind, index), Device(kind, index))


def _if_present(kind: str) -> Device | None:
    try:
        found = open_device(kind)
    except NoDeviceError:
        return None
    return None if found._queue.inherited else found


def device(kind: str | None = None) -> Device:
    """The device of a kind, or by default the one in METALRT_DEVICE, else Metal, CUDA or the CPU.

    Each call gives the same object. Raises NoDeviceError if the kind is not available.
    """
    kind = kind or os.environ.get("METALRT_DEVICE")
    if kind:
        return open_device(kind)
    return _if_present("metal") or _if_present("cuda") or open_device("cpu")


def devices() -> list[Device]:
    """The devices that work here, best first."""
    return [found for kind in _KINDS if (found := _if_present(kind))]


def _on_each_gpu(method: Callable[[GpuQueue], None]) -> None:
    for found in list(_alive):
        if isinstance(found._queue, GpuQueue):
            method(found._queue)


def _keep_cuda_open() -> None:
    """Leaves CUDA's context to the driver's own exit, as PyTorch does.

    Python's shutdown would free each device, and so destroy the context under whatever else is
    still attached to it, such as a profiler.
    """
    for found in list(_alive):
        if found.kind == "cuda":
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(found))


atexit.register(_keep_cuda_open)
os.register_at_fork(after_in_child=lambda: _on_each_gpu(GpuQueue.disown))
# Shutdown frees memory in no particular order, so no GPU may still be using any.
atexit.register(_on_each_gpu, GpuQueue.drain)
