"""The public face of the engine: a decoder, which opens sequences and steps them together."""

from collections.abc import Callable
from typing import NamedTuple

from metalrt._types import constructor_shows
from metalrt.models._decoding.budget import Shapes
from metalrt.models._decoding.engine import Engine, Stats
from metalrt.models._decoding.request import Run, Status
from metalrt.models._decoding.runner import DeviceRunner
from metalrt.models._decoding.scheduler import Scheduler
from metalrt.models._decoding.sequence import Sequence
from metalrt.models._decoding.snapshots import Markers
from metalrt.models._drafters import Drafter
from metalrt.models._text import Tokenizer


class TextFacts(NamedTuple):
    """What a decoder asks of its model's tokenizer, which is built only when it is first needed."""

    tokenizer: Callable[[], Tokenizer | None]
    stop_tokens: Callable[[], frozenset[int]]
    markers: Callable[[], Markers]


@constructor_shows()
class Decoder:
    """Caches and graphs for a number of sequences, from `Model.decoder`.

    Threads may share it: a second waits until the first's call has returned.

    Attributes:
        context: The most tokens that a sequence can hold.
        memory: The bytes of its pages, recurrent states and snapshots.
    """

    def __init__(self, _runner: DeviceRunner, _text: TextFacts) -> None:
        self.context, self.memory = _runner.context, _runner.memory
        self._runner, self._text = _runner, _text
        self._engine = Engine(Scheduler(_runner.pool, _runner.limits, _text.markers), _runner)
        # Only these, so that a decoder at rest is in no cycle, and its caches go when it does.
        self._started: dict[Sequence, Run] = {}

    @property
    def stats(self) -> Stats:
        """Totals of `rounds`, and of the tokens `drafted` and `accepted`."""
        return self._engine.stats

    def sequence(self) -> Sequence:
        """A new, empty sequence. Raises ValueError if all of the decoder's are open."""
        new = Sequence(self)
        self._engine.call(lambda: self._engine.scheduler.open(new._request))
        return new

    def step(self) -> dict[Sequence, list[int]]:
        """Runs one step, and gives the new tokens of each started sequence that has any.

        A step is one round of the sequences that are decoding, and one pass over a bounded number
        of prompt tokens. The tokens of a `generate` wait for its iterator.

        Raises:
            Exception: Once for each sequence that has failed, which is the error's `sequence`. The
                others go on, and the next step gives their tokens.
        """
        new = self._engine.call(self._step)
        if isinstance(new, Exception):
            raise new
        return new

    def _step(self) -> dict[Sequence, list[int]] | Exception:
        """The new tokens, or else an error that is due. Sequences may close meanwhile."""
        self._engine.step()
        for sequence, run in self._started.copy().items():
            if not sequence._awaits(run):
                self._started.pop(sequence, None)
            elif run.error and sequence._request.shown == len(sequence._request.tokens):
                return sequence._error()
        new = {}
        for sequence, run in self._started.copy().items():
            request = sequence._request
            if request.shown < len(request.tokens):
                new[sequence], request.shown = request.tokens[request.shown :], len(request.tokens)
            if run.status is Status.FINISHED and run.error is None:
                run.released = True
                self._started.pop(sequence, None)
        return new

    def _move(self, shapes: Shapes, drafter: Drafter | None) -> None:
        """Takes the prefix cache and the open sequences to larger caches, within a call."""
        engine, scheduler = self._engine, self._engine.scheduler
        engine.recover()  # which collects the rounds in flight
        new = DeviceRunner(self._runner.passes.network, drafter, shapes, self._runner.caches)
        new.wait()
        new.pool.take_over(scheduler.pool)
        # In one statement, so that Ctrl-C comes before or after.
        parts = new, new, new.context, new.limits, new.pool
        self._runner, engine.runner, self.context, scheduler.limits, scheduler.pool = parts
        self.memory = new.memory
        scheduler.repair()

    def _warm_up(self) -> None:
        """Compiles the usual kernels and captures the usual graphs, on a new decoder."""
        self._engine.call(self._runner.caches.fault_in)
        with self.sequence() as sequence:
            list(sequence.generate([0] * min(self.context - 1, 100) or [0], 2, stop=()))
        self._engine.call(self._runner.warm_up)
