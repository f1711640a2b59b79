"""Decides which sequences get pages and which tokens are computed next. It touches no device.

Requests are admitted in order of arrival. When pages run out, those of the prefix cache go first,
then those of sequences at rest, and then the youngest run is preempted, to be recomputed later.
So the oldest run always goes on.
"""

import collections
import enum
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from metalrt._errors import MetalRTError
from metalrt.models._decoding import snapshots
from metalrt.models._decoding.pool import Match, PagePool, Snapshot, common_length
from metalrt.models._decoding.request import (
    FinishReason,
    Report,
    Request,
    Run,
    Status,
    changing,
)

STEPPED = 16  # up to this many tokens, the decode kernels give the bits of single steps
_SAVES = 8  # snapshots in one pass, each of which cuts its recurrences in two
_ACTIVE = Status.PREFILL, Status.DECODING


class Limits(NamedTuple):
    """What a scheduler knows of its model and its device.

    Attributes:
        rows: The most that a round runs for one sequence.
        chunk: The prompt tokens of one step; `shared_chunk`, of one in which others are decoding.
        pairs: A bound on a step's tokens times their keys.
        reach: How many tokens the caches can rewind. None is any number, with no snapshots.
        exact: The kernels that compute a token decide its bits, so a recomputed one takes the same.
    """

    slots: int
    rows: int
    chunk: int
    shared_chunk: int
    pairs: int
    reach: int | None
    exact: bool


class Move(enum.Enum):
    PAGE = enum.auto()  # from page to page
    FORK = enum.auto()  # states and windows, from slot to slot
    SAVE = enum.auto()  # from a slot to a snapshot's row
    RESTORE = enum.auto()  # from a snapshot's row to a slot


class Copy(NamedTuple):
    move: Move
    source: int
    target: int
    position: int = 0


class Piece(NamedTuple):
    """Tokens of one request to compute, with the snapshots to take on the way.

    Attributes:
        stepped: It takes the decode kernels, and not those for prompts.
        draws: It ends a prompt, so a token is to be drawn.
    """

    request: Request
    start: int
    stop: int
    saves: list[Snapshot]
    stepped: bool
    draws: bool


class Scheduler:
    """The only writer of the requests and the pool.

    Attributes:
        copies: What the device must do, in this order, before any other work.
    """

    def __init__(
        self, pool: PagePool, limits: Limits, turn_ends: Callable[[], Collection[int]]
    ) -> None:
        self.pool, self.limits, self._turn_ends = pool, limits, turn_ends
        self.requests: dict[int, Request] = {}  # by slot
        self.copies: collections.deque[Copy] = collections.deque()
        self._arrivals = itertools.count(1)

    def having(self, *statuses: Status) -> list[Request]:
        """The oldest comes first."""
        found = [request for request in self.requests.values() if request.run.status in statuses]
        return sorted(found, key=lambda request: request.arrival)

    def open(self, request: Request) -> None:
        count = self.limits.slots
        if len(self.requests) == count:
            raise ValueError(
                f"all {count} of the decoder's sequences are open; close one, or make a decoder "
                "with more `sequences`"
            )
        request.slot = next(slot for slot in range(count) if slot not in self.requests)
        self.requests[request.slot] = request

    def close(self, request: Request) -> None:
        self.end(request)
        self.set_aside(request)
        del self.requests[request.slot]

    def fork(self, parent: Request, child: Request) -> None:
        """They share every page, and whichever first writes to the last one copies it."""
        with changing(child):
            self.copies.append(Copy(Move.FORK, parent.slot, child.slot))
            child.tokens, child.shown = list(parent.tokens), parent.shown
            child.pages = parent.pages[: self._pages_for(parent.computed)]
            self.pool.hold(child.pages)
            child.computed, child.floor = parent.computed, parent.floor
            child.hidden_at, child.arrival = parent.hidden_at, parent.arrival
            self.truncate(child, child.shown)

    def begin(self, request: Request, run: Run, ids: list[int]) -> None:
        """For a request whose last run has ended. Until the last line, this one would be undone."""
        run.released, request.arrival = True, next(self._arrivals)
        request.run = run
        request.tokens += ids
        if run.generates and run.first >= run.end:
            self._finish(request, "length")
        request.shown, run.released = run.first if run.generates else run.given, False

    def end(self, request: Request) -> None:
        """Ends a request's run, and drops the tokens that its caller has not seen."""
        run = request.run
        if run.status is Status.ENDED:
            return
        with changing(request):
            if run.generates and (run.reason is None or request.shown < len(request.tokens)):
                run.reason = "stop"
            self.truncate(request, request.shown)
            self._remember(request)
            run.status, run.matcher = Status.ENDED, None

    def truncate(self, request: Request, length: int) -> None:
        with changing(request):
            request.shown = length
            if length < len(request.tokens):
                request.tokens = request.tokens[:length]
            self._rewind(request, min(length, request.computed))

    def _rewind(self, request: Request, length: int) -> None:
        """Keeps that many tokens in the caches, or none if they cannot go back so far."""
        if length < request.floor:
            self._publish(request, length)
            length = request.floor = 0
        kept = self._pages_for(length)
        self.pool.release(request.pages[kept:])
        request.pages, request.computed = request.pages[:kept], length
        request.indexed = min(request.indexed, length // self.pool.page_size)
        if length < request.hidden_at:
            request.hidden_at = -1

    def set_aside(self, request: Request) -> None:
        """Gives a request's pages to the prefix cache, from where it may get them back."""
        with changing(request):
            self._remember(request)
            if self.limits.reach is None:
                self.pool.publish(request.tokens, request.pages, request.computed)
            self._rewind(request, 0)
            if request.run.status in _ACTIVE:
                request.run.status = Status.WAITING

    def _pages_for(self, length: int) -> int:
        return -(-length // self.pool.page_size)

    def _publish(self, request: Request, length: int) -> None:
        """Caches the full pages among that many tokens."""
        size = self.pool.page_size
        if (full := min(length, len(request.tokens)) // size) > request.indexed:
            self.pool.publish(request.tokens, request.pages, full * size)
            request.indexed = full

    def _remember(self, request: Request) -> None:
        """Caches what a request has computed, with a snapshot if that ends in an answer."""
        length, run = request.computed, request.run
        self._publish(request, length)
        answered = run.status is not Status.ENDED and length > run.first
        if self.limits.reach is not None and answered and length >= self.pool.page_size:
            node = self.pool.publish(request.tokens, request.pages, length)
            if length not in node.snapshots and (row := self.pool.take_row()) is not None:
                self.copies.append(Copy(Move.SAVE, request.slot, row, length))
                self.pool.add_snapshot(node, Snapshot(row, length))

    def _make_room(self, pages: int, spared: Request) -> bool:
        """Sets aside sequences at rest until that many pages are available."""
        if self.pool.available < pages:
            for other in self.having(Status.FINISHED, Status.ENDED, Status.WAITING):
                if self.pool.available < pages and other.pages and other is not spared:
                    self.set_aside(other)
        return self.pool.available >= pages

    def _grow(self, request: Request, length: int) -> bool:
        """Gives a request its own pages for positions `computed` to `length`, if there are any."""
        pool, pages = self.pool, request.pages
        index, used = divmod(request.computed, pool.page_size)
        new = max(self._pages_for(length) - len(pages), 0)

        def must_copy() -> bool:
            return used > 0 and pool.is_shared(pages[index])

        if not new and not must_copy():
            return True
        if not self._make_room(new + must_copy(), request):
            if used:
                pool.seize(pages[index])
            if pool.available < new + must_copy():
                return False
        with changing(request):
            if must_copy():
                shared, pages[index] = pages[index], pool.take()
                self.copies.append(Copy(Move.PAGE, shared, pages[index]))
                pool.release([shared])
            pages += [pool.take() for _ in range(new)]
        return True

    def reserve(self, rounds: int) -> bool:
        """Finds the pages for that many rounds of each decoding request, without preempting."""
        rows = self.limits.rows
        return all(
            self._grow(request, min(request.computed + rounds * rows, request.run.end + rows - 2))
            for request in self.having(Status.DECODING)
        )

    def preempt(self) -> None:
        """Sets aside the youngest run. No round may be in flight."""
        self.set_aside(self.having(*_ACTIVE)[-1])

    def pause(self, request: Request) -> None:
        """Takes a run out of the rounds until its caller has caught up. It keeps its caches."""
        if request.run.status is Status.DECODING:
            request.run.status = Status.WAITING

    def admit(self, request: Request, spare: int = 0) -> bool:
        """Gives a waiting request its cached prefix and its pages, if `spare` would be left."""
        run, length, pool = request.run, len(request.tokens), self.pool
        if run.generates:
            run.wanted = length - 1
        continues = request.hidden_at == request.computed == run.wanted + 1
        with changing(request):
            if request.computed > run.wanted and not continues:
                self._rewind(request, run.wanted)
        hit = self._look_up(request)
        if spare:
            # A hit's pages that somebody holds already are the only ones that cost nothing.
            pages, kept = (
                (hit.pages, hit.length) if hit.length else (request.pages, request.computed)
            )
            cost = self._pages_for(length) - sum(map(pool.is_held, pages[: kept // pool.page_size]))
            if not self._make_room(cost + spare, request):
                return False
            hit = self._look_up(request)
        with changing(request):
            if hit.length:
                self._resume(request, hit)
            if not self._grow(request, length):
                return False
            start = request.computed
            # A shorter prompt costs less to compute again than a snapshot costs to take.
            if self.limits.reach is not None and 4 * (length - start) > 5 * pool.page_size:
                ends = self._turn_ends()
                run.snapshots = snapshots.choose(request.tokens, hit, start, ends, pool.page_size)
            if run.cached is None:
                run.cached = max(start - run.given, 0)
                follows = start and not hit.length and length - start <= STEPPED + 1
                run.stepped_from = start if follows else run.first
            run.status = Status.PREFILL
        return True

    def _look_up(self, request: Request) -> Match:
        """A hit has a length only if it saves enough to pay for its copies."""
        run, size = request.run, self.pool.page_size
        if run.wanted - request.computed <= size // 4:
            return Match(0, [], 0, [])
        hit = self.pool.match(request.tokens, run.wanted, at_snapshot=self.limits.reach is not None)
        return hit if hit.length - request.computed >= size // 4 else Match(0, [], hit.shared, [])

    def _resume(self, request: Request, hit: Match) -> None:
        self.pool.hold(hit.pages)
        self.pool.release(request.pages)
        request.pages, request.computed, request.hidden_at = hit.pages, hit.length, -1
        request.indexed = hit.length // self.pool.page_size
        if hit.snapshots:
            self.copies.append(Copy(Move.RESTORE, hit.snapshots[-1].row, request.slot, hit.length))
            request.floor = hit.length
            snapshots.review(self.pool, hit)

    def admit_waiting(self) -> None:
        """Admits requests in order of arrival, until one does not fit."""
        if not (waiting := self.having(Status.WAITING)):
            return
        # A page for each run to grow into keeps a newcomer from being preempted at once.
        spare = sum(map(self._will_grow, self.having(*_ACTIVE)))
        leaders = self.having(Status.PREFILL)
        for request in waiting:
            long = len(request.tokens) > 2 * self.pool.page_size
            follows = long and any(self._follows(request, leader) for leader in leaders)
            if request.shown == len(request.tokens) and not follows:
                if not self.admit(request, spare):
                    return
                spare += self._will_grow(request)
                leaders.append(request)

    def _will_grow(self, request: Request) -> bool:
        return self._pages_for(request.run.end - 1) > len(request.pages)

    def _follows(self, request: Request, leader: Request) -> bool:
        """Whether to wait for a prefix that the leader is about to compute."""
        size = self.pool.page_size
        done = max(leader.computed, request.computed)
        shared = min(common_length(request.tokens, leader.tokens), len(request.tokens) - 1)
        if (position := shared // size * size) < done + 2 * size:
            return False
        if self.limits.reach is not None:
            leader.run.snapshots.setdefault(position, snapshots.QUESTION)
        return True

    def schedule(self, requests: Sequence[Request], busy: bool = False) -> list[Piece]:
        """Shares a step's tokens among prompts: some for the oldest, then shortest first."""
        limits, size = self.limits, self.pool.page_size
        keys = max(request.computed for request in requests)
        budget = limits.shared_chunk if busy else limits.chunk
        budget = min(budget, max(limits.pairs // max(keys, 1), size))
        stops = {request: request.computed for request in requests}

        def extend(request: Request, tokens: int) -> int:
            start, end = stops[request], self._piece_end(request)
            stop = min(start + tokens, end)
            if stop < end and limits.chunk >= size:
                stop = max(stop - stop % size, start)
            stops[request] = stop
            return stop - start

        budget -= extend(requests[0], min(max(budget // 4, size), budget))
        for request in sorted(requests, key=lambda each: len(each.tokens) - each.computed):
            budget -= extend(request, budget)
        pieces, room = [], _SAVES
        for request, stop in stops.items():
            if stop > request.computed or stop == len(request.tokens):
                pieces.append(self._piece(request, stop, room))
                room -= len(pieces[-1].saves)
        return pieces

    def _piece_end(self, request: Request) -> int:
        """How far one pass may take a request. An answer is recomputed as it was computed."""
        run, length = request.run, len(request.tokens)
        if not self.limits.exact:
            return length
        if not self._is_stepped(request):
            return run.stepped_from
        return min(length, request.computed + STEPPED + (length == run.first))

    def _is_stepped(self, request: Request) -> bool:
        return self.limits.exact and request.computed >= request.run.stepped_from

    def _piece(self, request: Request, stop: int, room: int) -> Piece:
        run, start, saves = request.run, request.computed, []
        for position in sorted(at for at in run.snapshots if start < at <= stop)[:room]:
            if (row := self.pool.take_row()) is not None:
                saves.append(Snapshot(row, position, run.snapshots[position], len(request.tokens)))
        draws = run.generates and stop == len(request.tokens)
        return Piece(request, start, stop, saves, self._is_stepped(request), draws)

    def update(self, piece: Piece) -> None:
        """Takes in a piece that the device has computed."""
        request, run = piece.request, piece.request.run
        self._advance(request, piece.stop)
        request.hidden_at, run.wanted = piece.stop, max(run.wanted, piece.stop)
        for snapshot in piece.saves:
            node = self.pool.publish(request.tokens, request.pages, snapshot.position)
            self.pool.add_snapshot(node, snapshot)
        self._publish(request, piece.stop)
        if piece.stop == len(request.tokens):
            run.status = Status.DECODING if piece.draws else Status.FINISHED

    def _advance(self, request: Request, length: int) -> None:
        request.computed = length
        if self.limits.reach is not None:
            request.floor = max(request.floor, length - self.limits.reach)

    def take(self, request: Request, report: Report) -> None:
        """Takes in the tokens that a request has generated."""
        run = request.run
        if not report.tokens:
            if report.error is None:
                request.failure = MetalRTError(
                    f"the model's logits are not finite after {len(request.tokens)} tokens; "
                    "its weights may be damaged"
                )
            self.fail(request, report.error or request.failure)
            return
        run.logprobs[len(request.tokens) - run.first :] = report.logprobs
        request.tokens += report.tokens
        self._advance(request, len(request.tokens) - 1)
        self._publish(request, min(request.computed, request.shown))
        self._check_end(request, report.complete)

    def _check_end(self, request: Request, complete: bool = False) -> None:
        run, length = request.run, len(request.tokens)
        if complete or (length > run.first and request.tokens[-1] in run.stops):
            self._finish(request, "stop")
        elif run.generates and length >= run.end:
            self._finish(request, "length")

    def _finish(self, request: Request, reason: FinishReason) -> None:
        request.run.reason, request.run.status = reason, Status.FINISHED

    def fail(self, request: Request, error: Exception | None) -> None:
        """Finishes a run with an error. Nothing says how far the device got with its caches."""
        with changing(request):
            request.run.error = error
            self._finish(request, "error")
            request.floor = 0
            self._rewind(request, 0)

    def repair(self) -> None:
        """Makes all consistent again after an exception, which may have come at any line.

        The requests that were changing lose their caches, and will resume from the prefix cache.
        """
        for request in self.requests.values():
            if request.changing:
                request.pages, request.hidden_at = [], -1
                request.computed = request.floor = request.indexed = 0
                if request.run.status is Status.ENDED:
                    request.tokens = request.tokens[: request.shown]
                elif request.run.status is not Status.FINISHED:
                    request.run.status = Status.WAITING
                    self._check_end(request)
                request.changing = 0
        self.pool.rebuild(page for request in self.requests.values() for page in request.pages)
