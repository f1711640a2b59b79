"""The arrays of a decoder's caches, its page tables, and the copies between them.

Most caches are paged from one pool. A sliding window instead has a ring of pages for each slot,
through a page table that wraps round. Like a recurrent state, a ring is saved in snapshots.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from metalrt import Buffer, Device
from metalrt.models._context import PAGE, Cache, Paged, pages_for
from metalrt.models._decoding.budget import Shapes, nbytes
from metalrt.models._decoding.request import Request
from metalrt.models._decoding.work import Copy, Move

_STACK_BYTES = 1 << 30  # Metal limits the length of one buffer


class _Stack(NamedTuple):
    """Caches that are alike, in one array so that one dispatch copies them all."""

    live: Buffer  # [caches, pages or slots, ...]
    saved: Buffer | None  # [caches, snapshots, ...], unless the pool pages them
    window: int | None  # if they are rings


class Caches:
    """Allocates the caches that the layers declare, and copies their pages, slots and snapshots.

    It takes over the arrays of `old` caches, or copies them to the start of larger ones.

    Attributes:
        arrays: What the ops get for each cache: [pages, PAGE, ...] or [slots, ...].
        tables: int32 [slots, pages], the page table for each window.
        hidden: [slots, D], the residual stream of the last token of each slot's last prompt.
    """

    def __init__(self, dev: Device, shapes: Shapes, width: int, old: "Caches | None") -> None:
        self.arrays: dict[Cache, Buffer] = {}
        self.saved: dict[Cache, Buffer] = {}
        self._stacks: list[_Stack] = []
        self._made: dict[object, list[Buffer]] = {}
        alike = collections.defaultdict(list)
        for cache in shapes.caches:
            window = cache.window if isinstance(cache, Paged) and shapes.ring(cache) else None
            alike[type(cache), cache.shape, cache.dtype, window].append(cache)
        for (_, _, dtype, window), caches in alike.items():
            in_slot, in_snapshot = shapes.in_slot(caches[0]), shapes.in_snapshot(caches[0])
            live = (shapes.slots, *in_slot) if in_slot else (shapes.pages, PAGE, *caches[0].shape)
            saved = (shapes.snapshots, *in_snapshot) if in_snapshot else (0,)
            most = max(_STACK_BYTES // max(nbytes(live, dtype), nbytes(saved, dtype), 1), 1)
            for first in range(0, len(caches), most):
                part = caches[first : first + most]
                key, sizes = (*part, live, saved), [(len(part), *s) for s in (live, saved)]
                same = old and old._made.get(key)
                arrays = same or [dev.empty(size, dtype, storage="local") for size in sizes]
                self._made[key] = arrays
                self._stacks.append(_Stack(arrays[0], arrays[1] if in_slot else None, window))
                for index, cache in enumerate(part):
                    array, self.saved[cache] = (array[index] for array in arrays)
                    self.arrays[cache] = array.reshape(-1, *live[2:]) if window else array
                    if old and not same:
                        self.arrays[cache][: len(old.arrays[cache])].copy_from(old.arrays[cache])
                        self.saved[cache][: len(old.saved[cache])].copy_from(old.saved[cache])

        self.hidden = dev.zeros((shapes.slots, width), storage="local")
        if old:
            self.hidden[: len(old.hidden)].copy_from(old.hidden)
        self._pages = np.full((shapes.slots, pages_for(shapes.length)), -1, np.int32)
        self._table = dev.array(self._pages, storage="local")
        self._uploaded: dict[int, list[int]] = {}
        self.tables: dict[int | None, Buffer] = {}
        for cache in shapes.caches:
            if isinstance(cache, Paged) and cache.window not in self.tables:
                table = self._table
                if ring := shapes.ring(cache):
                    slot, page = np.indices(self._pages.shape, np.int32)
                    table = dev.array(slot * ring + page % ring, storage="local")
                self.tables[cache.window] = table

    def upload(self, requests: Iterable[Request]) -> None:
        """Brings the page table up to date for these requests."""
        changed = {r.slot: list(r.pages) for r in requests if self._uploaded.get(r.slot) != r.pages}
        if changed:
            for slot, pages in changed.items():
                self._pages[slot, : len(pages)], self._pages[slot, len(pages) :] = pages, -1
            rows = slice(min(changed), max(changed) + 1)
            self._table[rows].copy_from(self._pages[rows])
            self._uploaded |= changed

    def fault_in(self) -> None:
        """Zeroes the snapshots of a new decoder, since a first write to memory is far slower."""
        for saved in self.saved.values():
            saved.copy_from(0)

    def reset(self) -> None:
        self._uploaded = {}

    def copy(self, copy: Copy, *, states: bool = True) -> None:
        """Without `states`, only the rings are saved."""
        move, source, target, position = copy
        if move is Move.FORK:
            self.hidden[target].copy_from(self.hidden[source])
        for live, saved, window in self._stacks:
            if saved is None:
                if move is Move.PAGE:
                    live[:, target].copy_from(live[:, source])
            elif move is Move.FORK:
                # Views of a whole stack interleave, and would be copied by way of a third array.
                for index in range(len(live)):
                    live[index, target].copy_from(live[index, source])
            elif move is not Move.PAGE and (states or window):
                spans = _window(position, window, live.shape[2]) if window else [_ALL]
                for in_slot, in_snapshot in spans:
                    if move is Move.SAVE:
                        saved[:, target, in_snapshot].copy_from(live[:, source, in_slot])
                    else:
                        live[:, target, in_slot].copy_from(saved[:, source, in_snapshot])


_ALL = slice(None), slice(None)


def _window(position: int, window: int, ring: int) -> Iterator[tuple[slice, slice]]:
    """The pages of the window before a position, as runs in its ring and in a snapshot."""
    first, done = max(position - window, 0) // PAGE, 0
    while left := pages_for(position) - first - done:
        start = (first + done) % ring
        count = min(left, ring - start)
        yield slice(start, start + count), slice(done, done + count)
        done += count
