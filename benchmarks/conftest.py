"""Runs the benchmarks on `metalrt.device()`, and ends with the table of ratios."""

import os

import pytest

import metalrt
from benchmarks import limits, report, timing

_CLOCK = timing.Clock()
_RECORDS = pytest.StashKey[list]()


def pytest_addoption(parser):
    parser.addoption("--seconds", type=float, default=0.4, help="time to spend on each contender")
    parser.addoption("--turns", type=int, default=0, help="take ratios from so many alternations")
    parser.addoption("--row", action="append", help="part of a row's name; may be repeated")
    parser.addoption("--no-peers", action="store_true", help="time metalrt alone")


def pytest_generate_tests(metafunc):
    if "entry" not in metafunc.fixturenames:
        return
    entries = list(metafunc.function.entries(metalrt.device().kind))
    if metafunc.config.getoption("no_peers"):
        entries = [entry for entry in entries if entry.contender == "metalrt"]
    parts = [part.lower() for part in metafunc.config.getoption("row") or [""]]
    entries = [entry for entry in entries if any(part in entry.row.name.lower() for part in parts)]
    metafunc.parametrize(
        "entry",
        [
            pytest.param(
                entry,
                id=f"{entry.row.name}-{entry.contender}",
                marks=pytest.mark.benchmark(group=entry.row.name, timer=_CLOCK),
            )
            for entry in entries
        ],
    )


def pytest_collection_modifyitems(items):
    """A case with no row for this device is not a skipped test."""
    items[:] = [
        item
        for item in items
        if "entry" not in item.fixturenames or hasattr(item.callspec.params["entry"], "row")
    ]


@pytest.fixture(scope="session")
def case_of():
    """Builds a row's inputs once for all its contenders."""
    latest = {}

    def build(entry):
        if latest.get("row") is not entry.row:
            latest.clear()
            latest.update(case=entry.case(metalrt.device(), **entry.row.shape), row=entry.row)
        return latest["case"]

    return build


@pytest.fixture
def measure(benchmark, case_of, pytestconfig):
    def run(entry):
        dev, case, record = metalrt.device(), case_of(entry), benchmark.extra_info
        record.update(row=entry.row.name, contender=entry.contender, target=entry.target)
        record.update(device=f"{dev.name} ({dev.architecture})", whole_call=entry.row.whole_call)
        records = pytestconfig.stash.setdefault(_RECORDS, [])
        try:
            timed = getattr(case, entry.contender)()
        except ModuleNotFoundError as error:
            if os.environ.get("CI"):
                raise
            records.append(record | {"missing": error.name})
            pytest.skip(f"{entry.contender} needs {error.name}")
        timed.verify()

        call, finish = timing.eager(timed), timing.finisher(timed.framework, dev)
        if benchmark.disabled:
            benchmark(call)
            finish()
            return
        timing.settle(dev)
        rounds, iterations = timing.schedule(call, finish, pytestconfig.getoption("seconds"))
        _CLOCK.finish, _CLOCK.calls = finish, timed.calls
        benchmark.pedantic(call, rounds=rounds, iterations=iterations)
        record["seconds"] = benchmark.stats.stats.median
        record["device_seconds"] = timing.device_seconds(timed, dev)
        if entry.contender == "metalrt" and (floor := limits.floor(case)):
            record["floor"], record["limit"], record["limit_rate"] = floor
        turns = pytestconfig.getoption("turns")
        if turns > 0 and entry.contender != "metalrt":
            record["in_turns"] = timing.in_turns(case.metalrt(), timed, dev, turns)
        records.append(record)
        if entry.row.stated and entry.row.stated[0] in dev.name:
            _, peer, seconds, target = entry.row.stated
            stated = {"contender": f"{peer} (stated)", "seconds": seconds, "target": target}
            records.append(record | stated | {"stated": True})

    return run


def pytest_benchmark_update_json(config, output_json):
    """Missing and stated peers leave no benchmark, so they are saved beside those."""
    records = config.stash.get(_RECORDS, [])
    output_json["untimed_peers"] = [x for x in records if "missing" in x or "stated" in x]


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if records := config.stash.get(_RECORDS, []):
        terminalreporter.section(f"metalrt against its peers, on {records[0]['device']}")
        terminalreporter.write_line("\n".join(report.table(records)))
