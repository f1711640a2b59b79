"""Checks of the scheduler's books, and a Ctrl-C that comes at a chosen line."""

import contextlib
import sys


def assert_books_balance(engine):
    """No page or snapshot is lost or counted twice, as a rebuild from the ground truth shows."""
    engine.call(lambda: None)
    scheduler, pool = engine.scheduler, engine.scheduler.pool

    def books():
        free = sorted(pool._free), sorted(pool._free_rows)
        return pool._holders, free, set(pool._idle), dict(pool._nodes), dict(pool._snapshots)

    kept = books()
    pool.rebuild(page for request in scheduler.requests.values() for page in request.pages)
    assert kept == books()


def assert_all_is_free(engine):
    assert_books_balance(engine)
    assert not engine.scheduler.requests
    assert engine.scheduler.pool.available == engine.scheduler.pool.size


@contextlib.contextmanager
def interrupt_at(line):
    """Raises KeyboardInterrupt once the decoder has run that many lines, and swallows it.

    It gives a list, which then holds the place.
    """
    place, left = [], [line]

    def count(frame, event, _):
        if event == "line":
            left[0] -= 1
            if left[0] == -1:
                place.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                raise KeyboardInterrupt
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if "_decoding" in frame.f_code.co_filename else None)
    try:
        yield place
    except KeyboardInterrupt:
        assert place
    finally:
        sys.settrace(before)
