"""Decides what the device does next, and keeps the host's view in step with it.

On a GPU the next round is queued before the host waits for this one, so the host's view of a run
is up to two rounds old. Whatever needs the exact state of one collects those rounds first.
"""

import collections
import contextlib
import dataclasses
from types import TracebackType
from typing import Literal, NamedTuple

import numpy as np

from metalrt import ExecutionError, MetalRTError
from metalrt._core.graph import Ticket
from metalrt.models._decoding import lookup
from metalrt.models._decoding.lanes import Lanes, Run
from metalrt.models._decoding.passes import WINDOW, Passes
from metalrt.models._decoding.rounds import Rounds, bucket
from metalrt.models._decoding.slots import Slot, Slots
from metalrt.models._drafters import Drafter
from metalrt.models._network import Network

_ADVICE_WEIGHT = 0.25  # of the newest round, in the running mean


@dataclasses.dataclass
class Stats:
    """Totals of a decoder: its rounds, the drafts that they verified, and those that they kept."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


class _Queued(NamedTuple):
    ticket: Ticket
    runs: list[Run]
    drafted: list[int]


class Scheduler:
    """Use it in a `with` block, which leaves it consistent after any exception."""

    def __init__(
        self, network: Network, count: int, context: int, draft: Drafter | Literal["lookup"] | None
    ) -> None:
        drafter = None if draft == "lookup" else draft
        self.rows = drafter.rows if drafter else lookup.ROWS if draft else 1
        self.network, self.context, self.stats = network, context, Stats()
        # A round may run rows beyond the last token that it keeps.
        self.slots = Slots(network, drafter, count, context + self.rows - 1)
        self.runs: dict[Slot, Run] = {}  # until they have been reported in full
        self._passes = Passes(network, drafter, self.slots)
        self._lanes = Lanes(network, bucket(count), count, self.rows)
        self._rounds = Rounds(self._passes, self._lanes, bucket(count), self.rows)
        self._waiting: collections.deque[Run] = collections.deque()
        self._queued: collections.deque[_Queued] = collections.deque()
        self._lookups: dict[Slot, lookup.Lookup] | None = {} if draft == "lookup" else None
        self._runs_ahead = network.device.kind != "cpu" and draft != "lookup"
        self._advice = float(self.rows)
        # With more, the CPU's greedy tokens could differ from the plain ones.
        self._most_rows = min(self.rows, WINDOW) if network.device.kind == "cpu" else self.rows
        self._unconfirmed: set[Slot] = set()  # with work outside rounds that no wait has covered

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Nothing says how far the device got, so the slots in use lose their caches.

        After a failure of the device they keep raising. After any other exception, such as Ctrl-C,
        they start again from their tokens.
        """
        if error is None:
            return
        if isinstance(error, ExecutionError):
            with contextlib.suppress(ExecutionError):  # that of the round queued behind it
                self.network.device.synchronize()
        for slot in self._unconfirmed.union(run.slot for run in self._lanes.runs):
            self.slots.forget(slot)
            if isinstance(error, ExecutionError):
                slot.failure = ExecutionError(f"this sequence was lost in a failure: {error}")
                self.runs.pop(slot, None)
        self._waiting = collections.deque(run for run in self.runs.values() if not run.finished)
        self._queued.clear()
        self._unconfirmed.clear()
        self._lanes.clear()

    def start(self, run: Run) -> None:
        self.runs[run.slot] = run
        if not run.finished:
            self._waiting.append(run)

    def stop(self, slot: Slot) -> None:
        """Ends a slot's run, if it has one."""
        self.settle(slot)
        if run := self.runs.get(slot):
            if run in self._lanes.runs:
                self._lanes.remove(run)
            if run in self._waiting:
                self._waiting.remove(run)
            run.end = 0  # for the rounds of padding that still list it
            del self.runs[slot]

    def stop_abandoned(self) -> None:
        for run in [run for run in self.runs.values() if run.abandoned]:
            self.stop(run.slot)

    def close(self, slot: Slot) -> None:
        """For a slot that has been stopped."""
        if self._lookups:
            self._lookups.pop(slot, None)
        self.slots.close(slot)

    def copy(self, parent: Slot, child: Slot) -> None:
        self.settle(parent)
        self._unconfirmed.add(child)
        self.slots.copy(parent, child)
        self._confirm()

    def _confirm(self) -> None:
        """A failure is reported to the first wait after it, which must not be somebody else's."""
        if self._unconfirmed and self.network.device.kind != "cpu":
            self.network.device.synchronize()
        self._unconfirmed.clear()

    def feed(self, slot: Slot, tokens: list[int], rows: int) -> np.ndarray:
        """Appends tokens, caches all of the slot's, and gives the logits of the last `rows`."""
        result = self.network.device.empty((rows, self.network.vocabulary))
        before, first = len(slot.tokens), len(slot.tokens) + len(tokens) - rows
        self._unconfirmed.add(slot)
        try:
            slot.tokens += tokens
            self.slots.reserve(slot, len(slot.tokens))
            if slot.cached == len(slot.tokens) and rows:
                result.copy_from(self._passes.last_logits(slot))
            while slot.cached < len(slot.tokens):
                if (logits := self._passes.prefill(slot, first)) is not None:
                    result[: slot.cached - first][-len(logits) :].copy_from(logits)
            self._confirm()
            return result.numpy()
        except BaseException:
            self._unconfirmed.add(slot)
            del slot.tokens[before:]
            raise

    def step(self) -> None:
        """One round of the runs that are generating, and then about a chunk of the prompts."""
        self.stop_abandoned()
        alone = not self._lanes.runs
        if not alone:
            if all(run.finished for queued in self._queued for run in queued.runs):
                self._queued.clear()  # only padding is left in them
                self._queue_round()
            if self._runs_ahead and not self._waiting and any(map(_may_go_on, self._lanes.runs)):
                self._queue_round()
            self._collect()
        budget = self._passes.chunk
        while self._waiting and (budget > 0 or alone):
            run = self._waiting[0]
            budget -= self._prefill(run)
            if run.slot.cached == len(run.slot.tokens):
                self._admit(self._waiting.popleft())
                alone = False
        self._confirm()

    def _prefill(self, run: Run) -> int:
        slot, before = run.slot, run.slot.cached
        self._unconfirmed.add(slot)
        self.slots.reserve(slot, run.end + self.rows - 1)
        if slot.cached < len(slot.tokens):
            self._passes.prefill(slot)
        return slot.cached - before

    def _admit(self, run: Run) -> None:
        """Draws a run's first token, from the logits of its prompt."""
        self._lanes.add(run).draw(self._passes.last_logits(run.slot))
        self._lanes.wait()
        self._unconfirmed.clear()
        self._take(run, self._lanes.read(run)[0])

    def _queue_round(self) -> None:
        runs = list(self._lanes.runs)
        if self._lookups is not None:
            drafted = [self._look_up(self._lookups, lane, run) for lane, run in enumerate(runs)]
            rows = bucket(1 + max(drafted))
        else:
            rows = min(bucket(max(round(self._advice), 2)), self._most_rows)
            drafted = [rows - 1] * len(runs)
        graph = self._rounds.graph(bucket(len(runs)), rows, any(run.penalised for run in runs))
        self._queued.append(_Queued(graph.replay(), runs, drafted))

    def _look_up(self, lookups: dict[Slot, lookup.Lookup], lane: int, run: Run) -> int:
        slot = run.slot
        if slot not in lookups:
            lookups[slot] = lookup.Lookup(slot.tokens)
        draft = lookups[slot].draft()[: run.end - len(slot.tokens) - 1]
        self._rounds.drafts[lane] = draft + [-1] * (self.rows - 1 - len(draft))
        return len(draft)

    def _collect(self) -> None:
        ticket, runs, drafted = self._queued.popleft()
        ticket.wait()
        self.stats.rounds += 1
        for run, count in zip(runs, drafted, strict=True):
            if not run.finished:
                tokens, advice = self._lanes.read(run)
                self.stats.drafted += count
                self.stats.accepted += max(len(tokens) - 1, 0)
                self._advice += _ADVICE_WEIGHT * (advice - self._advice) / len(runs)
                self._take(run, tokens)

    def settle(self, slot: Slot) -> None:
        """Collects the rounds that a slot is in."""
        run = self.runs.get(slot)
        while run and not run.finished and any(run in queued.runs for queued in self._queued):
            self._collect()

    def _take(self, run: Run, tokens: list[int]) -> None:
        slot = run.slot
        if tokens and tokens[-1] in run.stops:
            run.end = len(slot.tokens) + len(tokens)
        slot.tokens += tokens
        slot.cached = len(slot.tokens) - 1
        if not tokens:
            slot.failure = MetalRTError(
                f"the model's logits are not finite after {len(slot.tokens)} tokens; "
                "its weights may be damaged"
            )
        if run.finished:
            self._lanes.remove(run)


def _may_go_on(run: Run) -> bool:
    """Whether it could need a round after the next."""
    return run.end - len(run.slot.tokens) > 1
