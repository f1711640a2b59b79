"""The public faces of the scheduler: a decoder, and its sequences."""

import operator
import secrets
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from metalrt.models._decoding.lanes import Run
from metalrt.models._decoding.sampling import Sampling
from metalrt.models._decoding.scheduler import Scheduler, Stats
from metalrt.models._decoding.slots import Slot

_GREEDY = Sampling()


def count_of(caller: str, name: str, value: int, least: int) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{caller}: {name} must be an int, got {value!r}")
    if not least <= value < 2**30:
        raise ValueError(f"{caller}: {name} must be in {least}..{2**30 - 1}, got {value}")
    return int(value)


class Decoder:
    """Caches and graphs for a number of sequences, from `Model.decoder`. Use it from one thread."""

    def __init__(self, _scheduler: Scheduler, _stops: Callable[[], frozenset[int]]) -> None:
        self._scheduler, self._stops = _scheduler, _stops
        # Only these, so that a decoder at rest is in no cycle, and its caches go when it does.
        self._started: dict[Slot, Sequence] = {}

    @property
    def stats(self) -> Stats:
        """Totals of `rounds`, and of the tokens `drafted` and `accepted`."""
        return self._scheduler.stats

    def sequence(self) -> "Sequence":
        """A new, empty sequence. Raises ValueError if all of the decoder's are open."""
        return Sequence(self, self._scheduler.slots.open())

    def step(self) -> dict["Sequence", list[int]]:
        """Runs one round of all started sequences, and gives the new tokens of those with any.

        A long prompt takes a chunk a step while others are generating. The tokens of a `generate`
        wait for its iterator. Raises MetalRTError for a sequence whose logits are not finite; the
        others go on.
        """
        scheduler = self._scheduler
        with scheduler:
            scheduler.step()
        started = [(self._started.get(slot), run) for slot, run in scheduler.runs.items()]
        for sequence, run in started:
            if sequence and run.slot.failure:
                sequence._stop()
                sequence._usable("step")
        new = {}
        for sequence, run in started:
            if sequence and run.reported < len(run.slot.tokens):
                new[sequence] = run.slot.tokens[run.reported :]
                run.reported = len(run.slot.tokens)
            if sequence and run.finished:
                sequence._stop()
        return new


class Sequence:
    """A growing list of tokens, with its caches, from `Decoder.sequence`."""

    def __init__(self, _decoder: Decoder, _slot: Slot) -> None:
        self._decoder, self._scheduler, self._slot = _decoder, _decoder._scheduler, _slot
        self._closed = False

    @property
    def tokens(self) -> list[int]:
        """All that was fed or generated, with the stop token, and after an abandoned loop perhaps
        with some that it never yielded. Inside a loop, it waits for the round that a GPU is on.
        """
        if self._slot not in self._decoder._started:  # a loop that is still held may be abandoned
            with self._scheduler:
                self._scheduler.settle(self._slot)
        return list(self._slot.tokens)

    @property
    def done(self) -> bool:
        """Whether it has no more tokens to give, until the next `start` or `generate`."""
        run = self._scheduler.runs.get(self._slot)
        if run is None or run.abandoned:
            return True
        return run.finished and run.reported == len(self._slot.tokens)

    def feed(self, ids: Iterable[int], all_logits: bool = False) -> np.ndarray:
        """Appends tokens, and returns the float32 logits after the last, [vocabulary].

        With `all_logits`, those after each: [T, vocabulary]. It ends any generating. If it raises,
        even at Ctrl-C, it has appended nothing.
        """
        new = self._prepare("feed", ids)
        with self._scheduler:
            logits = self._scheduler.feed(self._slot, new, len(new) if all_logits else 1)
        return logits if all_logits else logits.reshape(-1)

    def start(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        sampling: Sampling | None = None,
        stop: Iterable[int] | None = None,
    ) -> None:
        """As `generate`, but the tokens come from `Decoder.step`, beside other sequences'."""
        self._start("start", ids, max_tokens, sampling, stop)
        self._decoder._started[self._slot] = self

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        sampling: Sampling | None = None,
        stop: Iterable[int] | None = None,
    ) -> Iterator[int]:
        """Appends tokens, and yields new ones up to a stop token, which is the last.

        Args:
            ids: It may be empty, to go on from the tokens that are there.
            max_tokens: The most to generate. The context's end is a limit too, and with None the
                only one.
            sampling: By default greedy.
            stop: By default the model's stop tokens.

        Raises:
            MetalRTError: From the loop, if the logits are not finite.
        """
        tokens = self._stream(self._start("generate", ids, max_tokens, sampling, stop))
        next(tokens)
        return tokens

    def fork(self) -> "Sequence":
        """Another sequence with the same tokens, which is not generating. It takes another slot."""
        self._usable("fork")
        child = self._decoder.sequence()
        try:
            with self._scheduler:
                self._scheduler.copy(self._slot, child._slot)
        except BaseException:
            child.close()
            raise
        return child

    def close(self) -> None:
        """Gives its slot back to the decoder. Closing twice does nothing."""
        if not self._closed:
            self._stop()
            self._closed = True
            self._scheduler.close(self._slot)

    def _stop(self) -> None:
        with self._scheduler:
            self._scheduler.stop(self._slot)
        self._decoder._started.pop(self._slot, None)

    def _usable(self, caller: str) -> None:
        if self._closed:
            raise ValueError(f"{caller}: the sequence is closed")
        if failure := self._slot.failure:
            raise type(failure)(*failure.args)

    def _checked(self, caller: str, name: str, ids: Iterable[int]) -> list[int]:
        try:
            tokens = [operator.index(token) for token in ids]
        except TypeError:
            raise TypeError(f"{caller}: {name} must be a list of ints, got {ids!r:.60}") from None
        limit = self._scheduler.network.vocabulary
        if wrong := [token for token in tokens if not 0 <= token < limit]:
            raise ValueError(f"{caller}: {name} must be in 0..{limit - 1}, got {wrong[0]}")
        return tokens

    def _prepare(self, caller: str, ids: Iterable[int]) -> list[int]:
        """Checks tokens that are to be appended, and only then ends any generating."""
        self._usable(caller)
        new, scheduler, slot = self._checked(caller, "ids", ids), self._scheduler, self._slot
        if not new and not slot.tokens:
            raise ValueError(f"{caller}: ids must hold a token, as the sequence has none")
        with scheduler:
            scheduler.stop_abandoned()
            scheduler.settle(slot)
        if len(slot.tokens) + len(new) > scheduler.context:
            raise ValueError(
                f"{caller}: {len(new)} tokens after {len(slot.tokens)} overflow the context of "
                f"{scheduler.context}; ask for a larger `context`"
            )
        self._stop()
        self._usable(caller)
        return new

    def _start(
        self,
        caller: str,
        ids: Iterable[int],
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: Iterable[int] | None,
    ) -> Run:
        context = self._scheduler.context
        limit = context if max_tokens is None else count_of(caller, "max_tokens", max_tokens, 0)
        if not isinstance(sampling := _GREEDY if sampling is None else sampling, Sampling):
            raise TypeError(f"{caller}: sampling must be a models.Sampling, got {sampling!r:.60}")
        stops = self._decoder._stops() if stop is None else self._checked(caller, "stop", stop)
        self._slot.tokens.extend(self._prepare(caller, ids))
        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        seed, first = (seed + 2**63) % 2**64 - 2**63, len(self._slot.tokens)
        end = min(first + limit, context)
        run = Run(self._slot, sampling, seed, frozenset(stops), first, end, reported=first)
        self._scheduler.start(run)
        return run

    def _stream(self, run: Run) -> Iterator[int]:
        scheduler, slot = self._scheduler, self._slot
        try:
            yield -1  # `generate` takes this, so that even a loop that never began is abandoned
            while scheduler.runs.get(slot) is run:
                if run.reported < len(slot.tokens):
                    run.reported += 1
                    yield slot.tokens[run.reported - 1]
                elif run.finished:
                    del scheduler.runs[slot]
                else:
                    with scheduler:
                        scheduler.step()
            if slot.failure:
                self._usable("generate")
        finally:
            run.abandoned = True
