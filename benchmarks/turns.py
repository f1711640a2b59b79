"""A pytest plugin through which benchmarks/compare.py times each row a turn at a time.

It is loaded into the benchmarks of any revision, so it imports nothing from this folder.
"""

import os
import statistics
import time
from multiprocessing.connection import Connection

from pytest_benchmark.fixture import BenchmarkFixture

_TURN_SECONDS = 0.01
_link = Connection(int(os.environ["METALRT_TURNS"]))
_pedantic = BenchmarkFixture.pedantic


def pytest_collection_finish(session):
    """Offers its rows, and runs those that come back, in that order."""
    import metalrt

    rows = {item.callspec.params["entry"].row.name: item for item in session.items}
    _link.send((metalrt.__file__, list(rows)))
    session.items[:] = [rows[name] for name in _link.recv()]


def _in_turns(benchmark, call, *, rounds, iterations):
    timed = benchmark._make_runner(call, (), {})
    _link.send("ready")
    while _link.recv():
        times, end = [], time.perf_counter() + _TURN_SECONDS
        while not times or time.perf_counter() < end:
            duration = timed(range(iterations))
            times.append((duration[0] if isinstance(duration, tuple) else duration) / iterations)
        _link.send(statistics.median_low(times))
    return _pedantic(benchmark, call, rounds=1)


def pytest_runtest_logreport(report):
    if report.failed or report.skipped:
        _link.send(f"{report.nodeid}: {report.longreprtext.strip().splitlines()[-1]}")


def pytest_configure():
    BenchmarkFixture.pedantic = _in_turns
