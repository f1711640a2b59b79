"""What a planner knows about an array: its layout, never its contents or its address."""

import math
from typing import NamedTuple

from metalrt._dtypes import CODES, SIZES


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def packed_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Row-major byte strides, with 0 along axes of length 1."""
    strides = []
    for length in reversed(shape):
        strides.append(itemsize if length > 1 else 0)
        itemsize *= length
    return tuple(reversed(strides))


class Layout(NamedTuple):
    """A view of one of a plan's arrays. An axis of length 1 always has stride 0."""

    name: str
    slot: int  # which array: the op's arguments come first, then its results, then scratch
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    dtype: str
    misalignment: int = 0  # the address of the array's first element, modulo 16
    writable: bool = True
    offset: int = 0  # bytes from the array's first element to this view's

    @classmethod
    def packed(cls, name: str, slot: int, shape: tuple[int, ...], dtype: str) -> "Layout":
        return cls(name, slot, shape, packed_strides(shape, SIZES[dtype]), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return SIZES[self.dtype]

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        itemsize = SIZES[self.dtype]
        return tuple([stride // itemsize for stride in self.byte_strides])

    @property
    def alignment(self) -> int:
        """The largest power of two, up to 16, that divides every element's address."""
        return math.gcd(16, self.misalignment + self.offset, *self.byte_strides)

    @property
    def aligned(self) -> bool:
        """Whether rows along the last axis are dense, and each starts on a 16-byte boundary."""
        start = self.misalignment + self.offset
        return math.gcd(16, start, *self.byte_strides[:-1]) == 16 and self.unit_stride(-1)

    @property
    def contiguous(self) -> bool:
        return self.byte_strides == packed_strides(self.shape, self.itemsize) or not self.size

    def unit_stride(self, axis: int) -> bool:
        shape = self.shape
        return not shape or shape[axis] <= 1 or self.byte_strides[axis] == SIZES[self.dtype]

    def extent(self) -> tuple[int, int]:
        """The bytes that a view with elements spans, counted from the array's first element."""
        low, high = self.offset, self.offset + SIZES[self.dtype]
        for axis, stride in enumerate(self.byte_strides):
            if stride < 0:
                low += (self.shape[axis] - 1) * stride
            else:
                high += (self.shape[axis] - 1) * stride
        return low, high

    def operand_fields(self) -> tuple[int, ...]:
        """The fields of `struct Operand`."""
        return (*self.strides, *(0,) * (4 - len(self.shape)), CODES[self.dtype], 1, self.aligned)

    def _viewed(self, shape: list[int], strides: list[int], shift: int = 0) -> "Layout":
        kept = tuple([s if n > 1 else 0 for n, s in zip(shape, strides, strict=True)])
        return self._replace(shape=tuple(shape), byte_strides=kept, offset=self.offset + shift)

    def narrow(self, axis: int, start: int, length: int) -> "Layout":
        shape = list(self.shape)
        shape[axis] = length
        return self._viewed(shape, list(self.byte_strides), start * self.byte_strides[axis])

    def split(self, axis: int, outer: int, inner: int) -> "Layout":
        """One axis as two."""
        axis %= self.ndim
        shape, strides = list(self.shape), list(self.byte_strides)
        shape[axis : axis + 1] = outer, inner
        strides.insert(axis, strides[axis] * inner)
        return self._viewed(shape, strides)

    def merged(self, axes: int) -> "Layout | None":
        """The first `axes` axes (perhaps none) as one, if a single stride can step through them."""
        count, step = 1, 0
        for axis in reversed(range(axes)):
            length, stride = self.shape[axis], self.byte_strides[axis]
            if length > 1 and count == 1:
                step = stride
            elif length > 1 and stride != step * count and self.size:
                return None
            count *= length
        shape, strides = (count, *self.shape[axes:]), (step, *self.byte_strides[axes:])
        return Layout(self.name, self.slot, shape, strides, *self[4:])


def given(array: Layout | None) -> Layout:
    """A struct's array that the op always sets."""
    assert array is not None
    return array
