"""The decoder that `Model.generate` keeps between calls, for its prefix cache and its graphs."""

import contextlib
import threading

from metalrt import AllocationError
from metalrt.models._context import pages_for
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
            for keeps, spares in (True, True), (True, False), (False, True):
                self._decoder = self._decoder if keeps else None
                with contextlib.suppress(AllocationError):
                    return self._open(text, ids, end, most if spares else end, spares)
            return self._open(text, ids, end, end, spares=False)

    def _open(self, text: TextFacts, ids: list[int], end: int, most: int, spares: bool) -> Sequence:
        network, drafter, decoder = self._network, self._draft[1], self._decoder
        # A prompt that has outgrown one context is a chat's, and will go on growing.
        context = min(end + max(len(ids) if decoder else len(ids) // 4, _ROOM), most)
        # A move cannot turn a window's pages into a ring, so that choice ignores the context.
        shapes = shapes_of(network, drafter, 1, context, horizon=min(network.context, _ROOM))
        if decoder is None:
            runner = DeviceRunner(network, drafter, shapes, *Budget(shapes).divide(network.device))
            self._decoder = decoder = Decoder(runner, text)
        else:
            added = min(end, len(ids) + _ROOM // 4) - common_length(ids, self._last)
            decoder._engine.call(lambda: self._enlarge(decoder, shapes, end, added, spares))
        self._last = ids
        return decoder.sequence()

    def _enlarge(
        self, decoder: Decoder, longer: Shapes, end: int, added: int, spares: bool
    ) -> None:
        """Makes room for the open answers and one more, which adds about `added` tokens."""
        old, pool, device = decoder._runner, decoder._runner.pool, self._network.device
        ends = [end, *(each.run.end for each in decoder._engine.scheduler.requests.values())]
        slots = old.shapes.slots * (2 if len(ends) > old.shapes.slots else 1)
        shapes = (old.shapes if end <= old.context else longer)._replace(slots=slots)
        pages, snapshots = max(pool.size, pages_for(shapes.length)), pool.snapshot_rows
        if (busy := sum(pages_for(each + old.limits.rows - 1) for each in ends)) > pages:
            pages = busy * 3 // 2 if spares else busy
        # The rest only keeps this call from evicting another chat.
        budget, share = Budget(shapes), spares * (device._free_bytes() + old.memory) // 4
        if (wanted := pool.used + pages_for(added) + 2) > pages:
            more = min(wanted * 3 // 2, pages_for(shapes.length + _CHATS * _ROOM))
            pages = max(pages, more) if budget.total(more, snapshots) <= share else pages
        if sum(each.rank > Rank.SPARE for each in pool.snapshots()) + 3 * len(ends) > snapshots:
            more = min(max(2 * snapshots, budget.snapshots_for(1)), budget.snapshots_for(_CHATS))
            snapshots = more if budget.total(pages, more) <= share else snapshots
        if (shapes, pages, snapshots) != (old.shapes, pool.size, pool.snapshot_rows):
            budget.require(pages, snapshots, device)
            decoder._move(DeviceRunner(self._network, self._draft[1], shapes, pages, snapshots))
