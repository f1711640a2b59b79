"""Keeps each request's pages and states in step with its tokens, and with the prefix cache."""

import collections

from metalrt.models._decoding.pool import Match, PagePool, Rank, Snapshot
from metalrt.models._decoding.request import Request, Status, changing
from metalrt.models._decoding.work import Copy, Limits, Move

ACTIVE = Status.PREFILL, Status.DECODING


class Pager:
    """The half of the scheduler that grows, shares, rewinds and evicts caches.

    Attributes:
        copies: What the device must do, in this order, before any other work.
    """

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self.pool, self.limits = pool, limits
        self.requests: dict[int, Request] = {}  # by slot
        self.copies: collections.deque[Copy] = collections.deque()

    def having(self, *statuses: Status) -> list[Request]:
        """The oldest comes first."""
        found = [request for request in self.requests.values() if request.run.status in statuses]
        return sorted(found, key=lambda request: request.arrival)

    def fork(self, parent: Request, child: Request) -> None:
        """They share every page, and whichever first writes to the last one copies it."""
        with changing(child):
            if parent.computed:
                self.copies.append(Copy(Move.FORK, parent.slot, child.slot))
            child.tokens, child.shown = list(parent.tokens), parent.shown
            child.pages = parent.pages[: self._pages_for(parent.computed)]
            self.pool.hold(child.pages)
            child.computed, child.floor = parent.computed, parent.floor
            child.hidden_at, child.arrival = parent.hidden_at, parent.arrival
            self.truncate(child, child.shown)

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
            if request.run.status in ACTIVE:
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
        length, run, pool = request.computed, request.run, self.pool
        self._publish(request, length)
        answered = run.status is not Status.ENDED and length > run.first
        if self.limits.reach is not None and answered and length >= pool.page_size:
            node = pool.publish(request.tokens, request.pages, length)
            row = None if length in node.snapshots else pool.take_row(Rank.USUAL, request.arrival)
            if row is not None:
                self.copies.append(Copy(Move.SAVE, request.slot, row, length))
                pool.add_snapshot(node, Snapshot(row, length, Rank.USUAL, request.arrival))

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

    def _advance(self, request: Request, length: int) -> None:
        request.computed = length
        if self.limits.reach is not None:
            request.floor = max(request.floor, length - self.limits.reach)
