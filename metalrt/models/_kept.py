"""The decoder that `Model.generate` keeps between calls, for its prefix cache and its graphs."""

import contextlib
import functools
import threading

from metalrt import AllocationError
from metalrt.models._context import PAGE, pages_for
from metalrt.models._decoding.budget import Budget, Shapes
from metalrt.models._decoding.decoder import Decoder, TextFacts
from metalrt.models._decoding.pool import Rank
from metalrt.models._decoding.runner import DeviceRunner, shapes_of
from metalrt.models._decoding.sequence import Sequence
from metalrt.models._drafters import Drafter, open_drafter
from metalrt.models._network import Network
from metalrt.models._prefix import common_length
from metalrt.models._source import Source

_ROOM = 4096  # tokens that a new context has to spare, and that each cached chat may have
_CHATS = 8  # that the cache grows to hold, within a quarter of the free memory


class KeptDecoder:
    """Starts with room for one chat, and moves its caches to larger arrays as calls need more.

    Only another draft, or too little memory for the move, replaces it. Open answers keep the old.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._lock = network, threading.RLock()
        self._decoder: Decoder | None = None
        self._draft: tuple[Source | None, Drafter | None] = None, None
        self._last: list[int] = []  # the last call's prompt

    def sequence(
        self, text: TextFacts, ids: list[int], end: int, most: int, draft: Source | None
    ) -> Sequence:
        """One that can go from `ids` to `end` tokens. The context grows to at most `most`."""
        with self._lock:
            if draft != self._draft[0]:
                self._decoder, self._draft = None, (None, None)  # which frees their memory first
                self._draft = draft, open_drafter(draft, self._network)
            # A prompt that has outgrown one context is a chat's, and will go on growing.
            roomy = min(end + max(len(ids) if self._decoder else len(ids) // 4, _ROOM), most)
            shared, self._last = common_length(ids, self._last), ids
            if kept := self._decoder:
                for room in (roomy, shared), (end, None):
                    with contextlib.suppress(AllocationError):
                        kept._engine.call(functools.partial(self._enlarge, kept, end, *room))
                        return kept.sequence()
            self._decoder = kept = None
            with contextlib.suppress(AllocationError):
                self._decoder = self._new(text, roomy)
            self._decoder = self._decoder or self._new(text, end)
            return self._decoder.sequence()

    def _shapes(self, slots: int, context: int) -> Shapes:
        """A move cannot turn a window's pages into a ring, so that choice ignores the context."""
        shapes = shapes_of(self._network, self._draft[1], slots, context)
        return shapes._replace(horizon=min(self._network.context, _ROOM))

    def _new(self, text: TextFacts, context: int) -> Decoder:
        shapes = Budget(self._shapes(1, context)).divide(self._network.device)
        return Decoder(DeviceRunner(self._network, self._draft[1], shapes), text)

    def _enlarge(self, decoder: Decoder, end: int, context: int, shared: int | None) -> None:
        """Makes room for a call, and with the tokens `shared` with the last, for the cache too."""
        old, pool, device = decoder._runner.shapes, decoder._runner.pool, self._network.device
        ends = [end, *(each.run.end for each in decoder._engine.scheduler.requests.values())]
        slots = old.slots * (2 if len(ends) > old.slots else 1)
        shapes = self._shapes(slots, decoder.context if end <= decoder.context else context)
        pages, snapshots = max(old.pages, pages_for(shapes.length)), old.snapshots
        budget, share = Budget(shapes), (device._free_bytes() + decoder.memory) // 4
        if shared is not None:
            busy = sum(map(pages_for, ends))
            pages = busy * 3 // 2 if busy > pages else pages
            added = min(end, len(self._last) + _ROOM // 4) - shared
            wanted = old.pages - len(pool._free) + pages_for(added) + 2
            more = min(wanted * 3 // 2, pages_for(shapes.length + _CHATS * _ROOM))
            if min(wanted, more) > pages and budget.total(more, snapshots) <= share:
                pages = more
            wanted = sum(each.rank > Rank.SPARE for each in pool.snapshots()) + 3 * len(ends)
            more = min(2 * snapshots + 1, budget.snapshots_for(_CHATS))
            # A call that differs little from the last is no other chat's.
            if added > PAGE and wanted > snapshots and budget.total(pages, more) <= share:
                snapshots = more
        if (shapes := shapes._replace(pages=pages, snapshots=snapshots)) != old:
            copied = (slots, snapshots) != (old.slots, old.snapshots)
            budget.require(pages * (pages > old.pages), snapshots * copied, device)
            decoder._move(shapes, self._draft[1])
