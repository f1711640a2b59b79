"""Divides a decoder's memory among its slots, pages and snapshots."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from metalrt import AllocationError, Device, _dtypes
from metalrt.models._context import PAGE, Cache, Paged, State, pages_for

_MOST_PAGES = 1 << 20  # the host lists them, and no context comes near


class Shapes(NamedTuple):
    """What a decoder's caches hold.

    Attributes:
        length: The positions of one sequence.
        slack: The positions that a sliding window's ring holds beyond the window.
        horizon: A window has a ring only if that is shorter than this many positions.
    """

    caches: Sequence[Cache]
    slots: int
    length: int
    slack: int
    horizon: int
    pages: int = 0
    snapshots: int = 0

    def ring(self, cache: Cache) -> int:
        """The pages that each slot has for a windowed cache, or 0 if it takes the pool's."""
        if isinstance(cache, State) or cache.window is None:
            return 0
        pages = pages_for(cache.window + self.slack) + 1
        return pages if pages < pages_for(self.horizon) else 0

    def in_slot(self, cache: Cache) -> tuple[int, ...] | None:
        """The shape of a slot's part of a cache, or None if that is in the pool's pages."""
        if isinstance(cache, State):
            return cache.shape
        return (self.ring(cache), PAGE, *cache.shape) if self.ring(cache) else None

    def in_snapshot(self, cache: Cache) -> tuple[int, ...] | None:
        if isinstance(cache, Paged) and cache.window and self.ring(cache):
            return pages_for(cache.window) + 1, PAGE, *cache.shape
        return self.in_slot(cache)

    def in_page(self, cache: Cache) -> tuple[int, ...] | None:
        return None if self.in_slot(cache) else (PAGE, *cache.shape)

    def nbytes(self, shapes: Iterable[tuple[int, ...] | None]) -> int:
        """For a shape of each cache."""
        pairs = zip(self.caches, shapes, strict=True)
        return sum(nbytes(shape, cache.dtype) for cache, shape in pairs if shape)


def nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * np.dtype(_dtypes.to_numpy(dtype)).itemsize


class Budget:
    """The sizes in bytes of the things that a decoder's memory is divided into.

    Attributes:
        least: Lets one sequence reach the context.
        default: Lets all reach it at once, with a few snapshots.
    """

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._each = shapes, pages_for(shapes.length)
        self._slots = shapes.slots * shapes.nbytes(map(shapes.in_slot, shapes.caches))
        self._page = shapes.nbytes(map(shapes.in_page, shapes.caches))
        self._snapshot = shapes.nbytes(map(shapes.in_snapshot, shapes.caches))
        self._wanted = self.snapshots_for(shapes.slots)
        self.least = self.total(self._each, 0)
        self.default = self.total(shapes.slots * self._each, self._wanted)

    def snapshots_for(self, chats: int) -> int:
        """A tool loop keeps three. The others are a system prompt's and those of a new turn."""
        return 3 + 3 * chats if self._snapshot and self._shapes.length > PAGE else 0

    def total(self, pages: int, snapshots: int) -> int:
        return self._slots + pages * self._page + snapshots * self._snapshot

    def divide(self, device: Device, memory: int | None = None) -> Shapes:
        """Its shapes, with the numbers of pages and of snapshots."""
        slots, free = self._shapes.slots, device._free_bytes()
        pages, snapshots = slots * self._each, self._wanted
        if memory is None:
            # Snapshots only save time, so they take no more than half of what would be left.
            left = max(free - self.total(pages, 0), 0)
            snapshots = min(snapshots, left // 2 // max(self._snapshot, 1))
        elif memory < self.least:
            raise ValueError(
                f"decoder: one sequence needs {_gb(self.least)} to reach its context, but memory "
                f"is {_gb(memory)} ({memory:,} bytes); raise it, or lower `context` or `sequences`"
            )
        else:
            spare = memory - self.least
            if snapshots:
                # Beyond the default, both the snapshots and the pages grow, to cache more chats.
                in_proportion = min(
                    snapshots * spare // (self.default - self.least),
                    snapshots * (memory - self._slots) // (self.default - self._slots),
                )
                snapshots = max(in_proportion, min(snapshots, spare // 2 // self._snapshot))
            left = memory - self.total(0, snapshots)
            pages = min(left // self._page, _MOST_PAGES) if self._page else pages
        if not self._page:  # they only list the tokens that lead to each snapshot
            pages += snapshots * self._each
        self.require(pages, snapshots, device, memory)
        return self._shapes._replace(pages=pages, snapshots=snapshots)

    def require(self, pages: int, snapshots: int, device: Device, memory: int | None = 0) -> None:
        if (needed := self.total(pages, snapshots)) > (free := device._free_bytes()):
            setting = "`memory`" if memory else "`context` or `sequences`, or set `memory`"
            raise AllocationError(
                f"decoder: the caches take {_gb(needed)}, and {device.name} has {_gb(free)} free; "
                f"lower {setting}{device._memory_advice}"
            )


def _gb(count: int) -> str:
    return f"{count / 1e9:,.{max(2, 11 - len(str(count)))}f} GB"
