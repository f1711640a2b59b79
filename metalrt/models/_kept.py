"""The decoder that `Model.generate` keeps between calls, for its prefix cache and its graphs."""

import contextlib
import threading
from collections.abc import Callable

from metalrt import AllocationError
from metalrt.models._decoding.decoder import Decoder
from metalrt.models._decoding.sequence import Sequence
from metalrt.models._source import Source

_LEAST_ROOM = 4096  # tokens


class KeptDecoder:
    """Replaces its decoder when a call needs more context, another draft, or one more slot.

    That loses the cache, so each replacement has room to spare. Open answers keep the old one.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._decoder: Decoder | None = None
        self._draft: Source | None = None
        self._slots = 1

    def sequence(
        self,
        allocate: Callable[[int, int, Source | None], Decoder],
        prompt: int,
        needed: int,
        most: int,
        draft: Source | None,
    ) -> Sequence:
        """One that can reach `needed` tokens. A new decoder's context is at most `most`."""
        with self._lock:
            kept = self._decoder.context if self._decoder and draft == self._draft else 0
            # A prompt that has outgrown one decoder is a chat's, and will go on growing.
            room = max(prompt if kept else prompt // 4, _LEAST_ROOM)
            slots, context = 1, min(needed + room, most)
            if self._decoder and kept >= needed:
                with contextlib.suppress(ValueError):  # every slot is taken
                    return self._decoder.sequence()
                if kept > 2 * context:  # too large to double for a short call
                    return allocate(1, needed, draft).sequence()
                slots, context = 2 * self._slots, kept
            self._decoder = None  # which frees its memory first
            try:
                decoder = allocate(slots, context, draft)
            except AllocationError:
                slots, decoder = 1, None
            self._slots, self._draft = slots, draft
            self._decoder = decoder or allocate(1, needed, draft)
            return self._decoder.sequence()
