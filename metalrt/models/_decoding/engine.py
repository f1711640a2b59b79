"""The loop between the scheduler and a runner, and its recovery from exceptions.

On a GPU the next round is queued before the host waits for this one, so the host's view of a run
is up to two rounds old. Whatever needs the exact state of one collects those rounds first.
"""

import collections
import copy
import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from metalrt._errors import ExecutionError
from metalrt.models._decoding.request import Report, Request, Run, Status, changing
from metalrt.models._decoding.scheduler import Scheduler
from metalrt.models._decoding.work import Copy, Piece

T = TypeVar("T")
_UNREAD = 32  # tokens, after which a run waits for its caller


@dataclasses.dataclass
class Stats:
    """Totals of a decoder: its rounds, the drafts that they verified, and those that they kept."""

    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


class Round(Protocol):
    """One round of some requests, ready to run."""

    def launch(self) -> None:
        """Queues all of it that does not need the tokens of the round before."""

    def finish(self) -> None:
        """Queues any rest, once those have been read. No other round or pass may come between."""

    def wait(self) -> None: ...

    def report(self, request: Request) -> Report:
        """Once for each request that was still decoding when this round ran."""


class Runner(Protocol):
    """What does the device's work."""

    def copy(self, copy: Copy) -> None: ...

    def prefill(self, pieces: Sequence[Piece]) -> list[Report]:
        """Computes the pieces, waits, and reports the token of each that draws one."""

    def prepare(self, requests: Sequence[Request]) -> Round:
        """Does all that could fail for a round, and changes no cache."""

    def runs_ahead(self, requests: Sequence[Request]) -> bool:
        """Whether a round can be launched before the last has been read."""

    def wait(self) -> None: ...

    def reset(self) -> None:
        """Forgets what it has told the device about the requests. No round is in flight."""


class _Flight(NamedTuple):
    round: Round
    runs: list[tuple[Request, Run]]

    def live(self) -> list[Request]:
        return [request for request, run in self.runs if run.status is Status.DECODING]


class Engine:
    """Everything that changes a request goes through `call`."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler, self.runner, self.stats = scheduler, runner, Stats()
        self._flights: collections.deque[_Flight] = collections.deque()
        self._lock, self._turnstile = threading.RLock(), threading.RLock()
        self._busy = False  # still set on entry if the last call ended in an exception

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` alone, in a consistent state, once closed and abandoned runs are cleared."""
        if self._busy:
            self._refuse_reentry()
        # Python's locks are not fair: a thread in a loop would keep this one until it had finished.
        with self._turnstile, self._lock:
            pass
        with self._lock:
            if self._busy:
                self.recover()
            self._busy = True
            for request in list(self.scheduler.requests.values()):
                if request.closed or request.owner() is None:
                    self.settle(request)
                    self.scheduler.close(request)
                elif request.run.released:
                    self.end(request)
            result = work()
            self._busy = False
            return result

    def _refuse_reentry(self) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        calls = (frame for frame in frames if frame.f_code is Engine.call.__code__)
        if sum(frame.f_locals["self"] is self for frame in calls) > 1:
            raise RuntimeError("a constraint or a signal handler must not use the running decoder")

    def recover(self) -> None:
        self.scheduler.repair()
        while self._flights:
            self._collect()
        self.runner.reset()

    def _attempt(self, work: Callable[[], object], suspects: Sequence[Request]) -> None:
        """Does device work. If it fails, only the suspects' runs end with the error."""
        try:
            copies = self.scheduler.copies
            while copies:
                self.runner.copy(copies[0])
                copies.popleft()
            work()
        except ExecutionError as error:
            self._lose(error, suspects)
        except Exception as error:
            self.recover()
            for request in suspects:
                self.scheduler.fail(request, copy.copy(error) if len(suspects) > 1 else error)

    def _lose(self, error: ExecutionError, suspects: Sequence[Request]) -> None:
        """After a failure of the device no cache is trusted, and the runs that it met are lost."""
        scheduler = self.scheduler
        lost = {*suspects, *(request for flight in self._flights for request in flight.live())}
        for request in scheduler.requests.values():
            request.changing = 1
        scheduler.pool.clear()
        scheduler.copies.clear()
        self._flights.clear()
        scheduler.repair()
        for request in lost:
            request.failure = ExecutionError(f"this sequence was lost in a failure: {error}")
            scheduler.fail(request, copy.copy(error))
        self.runner.reset()

    def settle(self, request: Request) -> None:
        """Collects the rounds that a request is in."""
        while request.run.status is Status.DECODING and any(
            request in flight.live() for flight in self._flights
        ):
            self._collect()

    def end(self, request: Request) -> None:
        self.settle(request)
        self.scheduler.end(request)

    def truncate(self, request: Request, length: int) -> None:
        if request.run.status is not Status.ENDED:  # so that its last snapshot is not beyond them
            request.shown, request.run.released = length, True
        self.end(request)
        self.scheduler.truncate(request, length)

    def fork(self, parent: Request, child: Request) -> None:
        self.settle(parent)
        self.scheduler.open(child)
        self.scheduler.fork(parent, child)
        # GPU errors surface at the next wait, so without one here another sequence would be blamed.
        self._attempt(self.runner.wait, [child])

    def compute(self, request: Request) -> None:
        """Computes one request's tokens now, taking pages from any other if it must."""
        scheduler = self.scheduler
        while request.run.status is Status.WAITING and not scheduler.admit(request):
            if self._flights:
                self._collect()
            else:
                scheduler.preempt()
        while request.run.status is Status.PREFILL:
            self._prefill(scheduler.schedule([request]))

    def step(self) -> None:
        """One round of the runs that are decoding, and then one pass over the prompts."""
        scheduler = self.scheduler
        for request in scheduler.having(Status.DECODING):
            if len(request.tokens) - request.shown >= _UNREAD:
                self.settle(request)
                scheduler.pause(request)
        if not any(flight.live() for flight in self._flights):
            self._flights.clear()  # only padding is left in them
            while not scheduler.reserve(rounds=1):
                scheduler.preempt()
            self._launch(scheduler.having(Status.DECODING))
        scheduler.admit_waiting()
        prompts, decoding = scheduler.having(Status.PREFILL), scheduler.having(Status.DECODING)
        longer = any(request.run.end - len(request.tokens) > 1 for request in decoding)
        ahead = self._flights and longer and not prompts and self.runner.runs_ahead(decoding)
        if ahead and scheduler.reserve(rounds=2):
            self._launch(decoding)
        if self._flights:
            self._collect()
        if self._flights:
            self._attempt(self._finish, self._flights[0].live()[-1:])
        if prompts and (prompts := scheduler.having(Status.PREFILL)):
            self._prefill(scheduler.schedule(prompts, busy=bool(decoding)))

    def _launch(self, requests: list[Request]) -> None:
        def launch() -> None:
            flight = _Flight(self.runner.prepare(requests), [(r, r.run) for r in requests])
            with changing(*requests):
                self._flights.append(flight)
                flight.round.launch()
                if len(self._flights) == 1:
                    flight.round.finish()

        if requests:
            # The youngest made the batch what it is, and the others have run without it.
            self._attempt(launch, requests[-1:])

    def _finish(self) -> None:
        if live := self._flights[0].live():
            with changing(*live):
                self._flights[0].round.finish()

    def _collect(self) -> None:
        flight = self._flights[0]
        live = flight.live()
        try:
            if live:
                self._finish()  # in case an exception came between its halves
                flight.round.wait()
        except ExecutionError as error:
            self._lose(error, live)
            return
        with changing(*live):
            self._flights.popleft()
            self.stats.rounds += bool(live)
            for request in live:
                report = flight.round.report(request)
                self.stats.drafted += report.drafted
                self.stats.accepted += max(len(report.tokens) - 1, 0)
                self.scheduler.take(request, report)

    def _prefill(self, pieces: list[Piece]) -> None:
        requests = [piece.request for piece in pieces]

        def compute() -> None:
            with changing(*requests):
                reports = iter(self.runner.prefill(pieces))
                for piece in pieces:
                    self.scheduler.update(piece)
                    if piece.draws:
                        self.scheduler.take(piece.request, next(reports))

        self._attempt(compute, requests)
