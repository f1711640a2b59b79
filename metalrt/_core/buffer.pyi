from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, SupportsFloat, SupportsIndex, TypeAlias, final

import numpy as np
from numpy.typing import DTypeLike
from typing_extensions import CapsuleType

from metalrt._core.queue import Queue
from metalrt._device import Device

_Axis: TypeAlias = SupportsIndex | slice | EllipsisType | None
_Index: TypeAlias = _Axis | tuple[_Axis, ...]
_Nested: TypeAlias = float | list[_Nested]

@final
class Buffer:
    """A strided array in a device's memory. Get one from a Device or from an op.

    Indexing gives views, and assignment queues a copy. A Buffer compares with a number by value,
    and with another Buffer by identity; one of a single element also converts to a number.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
    @property
    def dtype(self) -> np.dtype[np.generic]:
        """As NumPy's; bfloat16 is that of `ml_dtypes`."""
    @property
    def ndim(self) -> int:
        """The number of axes."""
    @property
    def size(self) -> int:
        """The number of elements."""
    @property
    def nbytes(self) -> int:
        """`size` times the bytes of an element, whatever the strides."""
    @property
    def device(self) -> Device:
        """The Device whose memory it is."""
    @property
    def storage(self) -> Literal["shared", "private"]:
        """The host can view only shared storage."""
    def __len__(self) -> int: ...
    def __getitem__(self, index: _Index, /) -> Buffer: ...
    def __setitem__(self, index: _Index, data: object, /) -> None: ...
    def __eq__(self, other: object, /) -> bool: ...
    def __lt__(self, other: SupportsFloat, /) -> bool: ...
    def __le__(self, other: SupportsFloat, /) -> bool: ...
    def __gt__(self, other: SupportsFloat, /) -> bool: ...
    def __ge__(self, other: SupportsFloat, /) -> bool: ...
    def __hash__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __int__(self) -> int: ...
    def __float__(self) -> float: ...
    def __index__(self) -> int: ...
    def reshape(self, *shape: int | Sequence[int]) -> Buffer:
        """A view of another shape; ValueError if the strides do not allow one."""
    def swapaxes(self, first: int, second: int) -> Buffer:
        """A view with two axes exchanged."""
    def numpy(self) -> np.ndarray:
        """A NumPy view of the memory, after the queued work that touches it has finished.

        The view is coherent until the buffer's next queued use.
        """
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray: ...
    def item(self) -> float:
        """The one element, as a Python number. It waits as `numpy` does."""
    def tolist(self) -> _Nested:
        """The elements, as nested lists. It waits as `numpy` does."""
    def astype(self, dtype: DTypeLike) -> Buffer:
        """Queues a contiguous copy in another dtype. Floats become integers by truncation."""
    def copy(self) -> Buffer:
        """Queues a contiguous copy, of the same storage."""
    def copy_from(self, data: object) -> None:
        """Queues a copy of `data`, broadcast to this shape, without waiting.

        `data` is a Buffer of the same device and dtype, or host data, which is read at once.
        """
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType:
        """Exports the memory, after the queued work that touches it has finished."""
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def _broadcast(self, shape: tuple[int, ...]) -> Buffer: ...
    def _strided(
        self, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: DTypeLike
    ) -> Buffer: ...
    def _may_overlap(self, other: Buffer) -> bool: ...
    def _host_view(self) -> np.ndarray: ...

def empty(queue: Queue, shape: tuple[int, ...], dtype: str, private: bool) -> Buffer: ...
def wrap_ndarray(queue: Queue, array: np.ndarray) -> Buffer: ...
