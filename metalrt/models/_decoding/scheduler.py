"""Decides which sequences get pages and which tokens are computed next. It touches no device.

Requests are admitted in order of arrival. When pages run out, those of the prefix cache go first,
then those of sequences at rest, and then the youngest run is preempted, to be recomputed later.
So the oldest run always goes on.
"""

import itertools
from collections.abc import Callable, Sequence

from metalrt._errors import MetalRTError
from metalrt.models._decoding import snapshots
from metalrt.models._decoding.pager import ACTIVE, Pager
from metalrt.models._decoding.pool import PagePool, Rank, Snapshot
from metalrt.models._decoding.request import FinishReason, Report, Request, Run, Status, changing
from metalrt.models._decoding.work import STEPPED, Limits, Piece
from metalrt.models._prefix import common_length

_SAVES = 8  # snapshots in one pass, each of which cuts its recurrences in two


class Scheduler(Pager):
    """The only writer of the requests and the pool."""

    def __init__(
        self, pool: PagePool, limits: Limits, markers: Callable[[], snapshots.Markers]
    ) -> None:
        super().__init__(pool, limits)
        self._markers = markers
        self._arrivals = itertools.count(1)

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

    def reserve(self, rounds: int) -> bool:
        """Finds the pages for that many rounds of each decoding request, without preempting."""
        rows = self.limits.rows
        return all(
            self._grow(request, min(request.computed + rounds * rows, request.run.end + rows - 2))
            for request in self.having(Status.DECODING)
        )

    def preempt(self) -> None:
        """Sets aside the youngest run. No round may be in flight."""
        self.set_aside(self.having(*ACTIVE)[-1])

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
            if pool.available < cost + spare:
                if not self._make_room(cost + spare, request):
                    return False
                hit = self._look_up(request)  # setting others aside has changed the cache
        with changing(request):
            if hit.length:
                self._resume(request, hit)
            start = request.computed
            if self.limits.reach is not None and (hit.length or length - start > pool.page_size):
                run.snapshots = snapshots.plan(pool, request, hit, self._markers())
            if not self._grow(request, length):
                return False
            if run.cached is None:
                run.cached = max(start - run.given, 0)
                follows = start and not hit.length and length - start <= STEPPED + 1
                run.stepped_from = start if follows else run.first
            run.status = Status.PREFILL
        return True

    def admit_waiting(self) -> None:
        """Admits requests in order of arrival, until one does not fit."""
        if not (waiting := self.having(Status.WAITING)):
            return
        # A page for each run to grow into keeps a newcomer from being preempted at once.
        spare = sum(map(self._will_grow, self.having(*ACTIVE)))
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
        page = slice(done + size, done + 2 * size)
        if request.tokens[page] != leader.tokens[page]:  # which is usual, and quick to see
            return False
        shared = min(common_length(request.tokens, leader.tokens), len(request.tokens) - 1)
        if (position := shared // size * size) < done + 2 * size:
            return False
        if self.limits.reach is not None:
            leader.run.snapshots.setdefault(position, Rank.USUAL)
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
            rank = run.snapshots[position]
            if (row := self.pool.take_row(rank, request.arrival)) is not None:
                saves.append(Snapshot(row, position, rank, request.arrival, len(request.tokens)))
        draws = run.generates and stop == len(request.tokens)
        return Piece(request, start, stop, saves, self._is_stepped(request), draws)

    def update(self, piece: Piece) -> None:
        """Takes in a piece that the device has computed."""
        request, run = piece.request, piece.request.run
        self._advance(request, piece.stop)
        request.hidden_at, run.wanted = piece.stop, max(run.wanted, piece.stop)
        for snapshot in piece.saves:
            page_end = self._pages_for(snapshot.position) * self.pool.page_size
            node = self.pool.publish(request.tokens, request.pages, min(page_end, piece.stop))
            self.pool.add_snapshot(node, snapshot)
        self._publish(request, piece.stop)
        if piece.stop == len(request.tokens):
            run.status = Status.DECODING if piece.draws else Status.FINISHED

    def take(self, request: Request, report: Report) -> None:
        """Takes in the tokens that a request has generated."""
        run = request.run
        if not report.tokens:
            error, where = report.error, f"after {len(request.tokens)} tokens"
            if error is None and run.sampling.logit_bias:
                error = MetalRTError(f"no token has a finite logit {where}; check `logit_bias`")
            elif error is None:
                error = request.failure = MetalRTError(
                    f"the model's logits are not finite {where}; its weights may be damaged"
                )
            self.fail(request, error)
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

    def fail(self, request: Request, error: Exception) -> None:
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
