"""The scheduler, the pool and the engine, against a runner that needs no device."""

import ast
import contextlib
import random
from pathlib import Path

import pytest

from metalrt.models._decoding import engine as engine_module
from metalrt.models._decoding.engine import Engine
from metalrt.models._decoding.pool import PagePool
from metalrt.models._decoding.request import Request, Run, Status
from metalrt.models._decoding.scheduler import Scheduler
from metalrt.models._decoding.snapshots import Markers
from metalrt.models._prefix import common_length
from tests.models.scheduling import fake
from tests.models.scheduling.support import assert_all_is_free, assert_books_balance, interrupt_at

CONTEXT = 48


class Caller:
    """Uses an engine as `Decoder` and `Sequence` do, and checks each token that it is shown."""

    def __init__(self, kind, rng, slots=3, rows=1, chunk=8, spare=0, snapshots=3, **options):
        options = {"ahead": False, "exact": False} | options
        self.rng, self.runner = rng, fake.Runner(kind, slots, rows, chunk, rng=rng, **options)
        pool = PagePool(-(-(CONTEXT + rows - 1) // fake.PAGE) + spare, fake.PAGE, snapshots)
        self.scheduler = Scheduler(pool, self.runner.limits, lambda: Markers({0}, {1}))
        self.engine = Engine(self.scheduler, self.runner)

    def live(self):
        return [request for request in self.scheduler.requests.values() if not request.closed]

    def open(self, parent=None):
        request = Request(-1, lambda: self)
        try:
            if parent:
                self.engine.call(lambda: self.engine.fork(parent, request))
                assert request.tokens == parent.tokens[: parent.shown]
                self._failed(request)
            else:
                self.engine.call(lambda: self.scheduler.open(request))
        except KeyboardInterrupt:
            request.closed = True
            raise
        return request

    def _begin(self, request, run, ids):
        self.engine.end(request)
        self.scheduler.begin(request, run, ids)

    def start(self, request, ids, count, stops=()):
        first = request.shown + len(ids)
        run = Run(request.shown, first, min(first + count, CONTEXT), stops=frozenset(stops))
        self.engine.call(lambda: self._begin(request, run, ids))

    def feed(self, request, ids):
        length, read = request.shown + len(ids), []
        run = Run(request.shown, length, length, generates=False, wanted=length - 1)
        run.reader = read.append
        try:
            self.engine.call(lambda: (self._begin(request, run, ids), self.engine.compute(request)))
        except KeyboardInterrupt:
            run.released = True
            raise
        if self._failed(request):
            return
        request.shown = length
        assert read == [fake.digest(request.tokens)]

    def _failed(self, request):
        if not (error := request.run.error):
            return False
        if str(error) != "planted":
            raise error
        request.run.released, request.closed = True, request.failure is not None
        return True

    def truncate(self, request, length):
        self.engine.call(lambda: self.engine.truncate(request, length))

    def step(self, slow=False):
        """A slow caller leaves some tokens unread."""
        self.engine.call(self.engine.step)
        for request in self.live():
            run = request.run
            assert request.indexed * fake.PAGE <= request.computed >= request.hidden_at
            if run.generates and not run.released and run.status is not Status.ENDED:
                stop = len(request.tokens)
                stop = self.rng.randint(request.shown, stop) if slow else stop
                for at in range(request.shown, stop):
                    assert request.tokens[at] == fake.next_token(fake.digest(request.tokens[:at]))
                    assert at < run.end and (
                        at == run.first or request.tokens[at - 1] not in run.stops
                    )
                request.shown = stop
            self._failed(request)

    def finish(self):
        for _ in range(1000):
            self.step()
            if not self.scheduler.having(Status.WAITING, Status.PREFILL, Status.DECODING):
                return
        raise AssertionError("some sequence starves")


def act(caller, texts):
    """One random call. New tokens mostly continue an earlier text, so that prefixes are shared."""
    rng, live = caller.rng, caller.live()
    action = rng.choices(
        ["open", "fork", "start", "feed", "truncate", "abandon", "close", "step"],
        [3, 1, 4, 1, 1, 1, 2, 12],
    )[0]
    request = rng.choice(live) if live else None
    if request is None or action in ("open", "fork"):
        if len(live) < caller.runner.limits.slots:
            caller.open(request if action == "fork" else None)
    elif action in ("start", "feed"):
        ids = rng.choice(texts)[request.shown : rng.randint(0, CONTEXT)]
        ids += rng.choices(range(fake.VOCABULARY), k=rng.choice([0, 1, 3, 20]))
        ids = ids[: CONTEXT - request.shown] or [1][request.shown :]
        if action == "feed":
            caller.feed(request, ids)
        else:
            caller.start(request, ids, rng.choice([0, 1, 5, 40]), rng.choice([(), (), (2,)]))
    elif action == "truncate":
        caller.truncate(request, rng.randint(0, request.shown))
    elif action == "abandon":
        request.run.released = True
    elif action == "close":
        texts.append(request.tokens[: request.shown])
        request.closed = True
    else:
        caller.step(slow=rng.random() < 0.3)


def run_schedule(kind, seed, trouble):
    rng = random.Random(seed)
    caller = Caller(
        kind,
        rng,
        slots=rng.randint(1, 5),
        rows=rng.choice([1, 3]),
        chunk=rng.choice([3, 8, 24]),
        spare=rng.choice([0, 0, 3, 12, 60]),
        snapshots=rng.choice([0, 1, 6]),
        ahead=rng.random() < 0.5,
        exact=rng.random() < 0.5,
    )
    caller.runner.failures = 0.02 * (trouble == "failures")
    texts = [rng.choices(range(fake.VOCABULARY), k=CONTEXT)]
    for _ in range(60):
        with (
            interrupt_at(rng.randrange(rng.choice([40, 400])))
            if trouble == "ctrl-c"
            else contextlib.nullcontext()
        ):
            act(caller, texts)
        if rng.random() < 0.05:
            assert_books_balance(caller.engine)
    caller.runner.failures = 0
    caller.finish()
    for request in caller.live():
        if request.shown:
            caller.feed(request, [])
        request.closed = True
    assert_all_is_free(caller.engine)


@pytest.mark.parametrize("kind", fake.KINDS)
@pytest.mark.parametrize(("trouble", "count"), [(None, 600), ("ctrl-c", 300), ("failures", 200)])
def test_random_schedules(monkeypatch, kind, trouble, count):
    monkeypatch.setattr(engine_module, "_UNREAD", 4)
    for seed in range(count):
        try:
            run_schedule(kind, seed, trouble)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("kind", fake.KINDS)
def test_the_oldest_run_finishes_however_many_come_after_it(kind):
    caller = Caller(kind, random.Random(0))
    caller.start(oldest := caller.open(), [1] * 30, 18)
    for turn in range(60):
        for request in caller.live():
            request.closed = request is not oldest and request.run.status is Status.FINISHED
        while len(caller.live()) < 3:
            caller.start(caller.open(), [2, turn % 3], 6)
        caller.step()
    assert oldest.run.reason == "length"


@pytest.mark.parametrize("kind", fake.KINDS)
def test_a_run_that_is_not_read_pauses_with_its_last_round_taken_in(kind):
    caller = Caller(kind, random.Random(0), ahead=True)
    caller.start(request := caller.open(), [1], 45)
    for _ in range(45):
        caller.engine.call(caller.engine.step)
    assert len(request.tokens) - request.shown == engine_module._UNREAD + 1
    caller.finish()
    assert request.run.reason == "length"


def test_rounds_run_ahead_while_a_prompt_waits_for_pages():
    caller = Caller("attention", random.Random(0), ahead=True)
    caller.start(caller.open(), [1] * 8, 30)
    caller.start(waiting := caller.open(), [2] * 46, 1)
    caller.step()
    for _ in range(20):
        caller.step()
        assert waiting.run.status is Status.WAITING and caller.engine._flights


def test_the_oldest_run_is_never_preempted():
    caller = Caller("attention", random.Random(0))
    for token in range(3):
        caller.start(caller.open(), [token] * 4, 40)
    oldest, statuses = caller.live()[0], set()
    while oldest.run.reason is None:
        length = len(oldest.tokens)
        caller.step()
        assert len(oldest.tokens) == length + 1
        statuses |= {request.run.status for request in caller.live()}
    assert Status.WAITING in statuses


def test_short_prompts_do_not_keep_a_long_one_waiting_for_pages():
    caller = Caller("attention", random.Random(0), slots=5)
    caller.start(caller.open(), [0] * 8, 4)
    caller.start(long := caller.open(), [1] * 46, 1)
    for turn in range(30):
        for request in caller.live():
            request.closed = request is not long and request.run.status is Status.FINISHED
        if len(caller.live()) < 5 and turn % 2:
            caller.start(caller.open(), [2] * 3, 4)
        caller.step()
    assert long.run.reason == "length"


@pytest.mark.parametrize("kind", fake.KINDS)
def test_prompts_that_arrive_together_compute_their_shared_prefix_once(kind):
    caller = Caller(kind, random.Random(0), spare=60)
    for last in range(3):
        caller.start(caller.open(), [1, 2] * 16 + [last] * 3, 1)
    caller.finish()
    assert caller.runner.computed == 32 + 3 * 3


def test_common_length():
    for length in range(40):
        assert common_length([0] * length + [1, 0], [0] * 50) == length
        assert common_length((0,) * 50, (0,) * length) == length


def test_policy_imports_no_device():
    policy = {"request", "pool", "snapshots", "pager", "work", "scheduler", "engine", "sampling"}
    allowed = {f"metalrt.models._decoding.{name}" for name in policy}
    allowed |= {"metalrt._errors", "metalrt.models._prefix"}
    for name in policy:
        source = Path(engine_module.__file__).with_stem(name).read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("metalrt"):
                assert {node.module, f"{node.module}.{node.names[0].name}"} & allowed, name
