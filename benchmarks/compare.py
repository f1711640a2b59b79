"""Compares the working tree's speed with a git revision's, and fails on a slowdown.

    python -m benchmarks.compare main --row "layer step" --row top-16

Each side runs its own benchmarks in a process of its own, and the two take short turns on a row, so
that a machine whose speed drifts slows both alike. A process can also be unlucky for its whole
life, so a row that may be slower is tried again in new ones, until three attempts agree.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.report import in_units
from benchmarks.timing import median_by
from scripts.fetch import once

ROOT = Path(__file__).resolve().parents[1]
_AGREEING = 3  # attempts
_LEAST_TURNS = 7


class Timing(NamedTuple):
    before: float
    after: float

    @property
    def ratio(self):
        return self.after / self.before


def _run(*command, folder=ROOT):
    done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr.decode()[-1000:].strip()}")
    return done.stdout


def _build(folder):
    _run(sys.executable, "setup.py", "build_ext", "--inplace", folder=folder)


def built_revision(revision):
    commit = _run("git", "rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()

    def make(folder):
        print(f"building {revision}", file=sys.stderr)
        with tarfile.open(fileobj=io.BytesIO(_run("git", "archive", commit))) as files:
            files.extractall(folder, filter="data")
        _build(folder)

    return once(ROOT / ".cache" / "revisions" / commit, make)


class Side:
    """The benchmarks of one folder, in a process that benchmarks/turns.py steers."""

    def __init__(self, folder, cleanup):
        self.link, theirs = multiprocessing.Pipe()
        self.log = cleanup.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        paths = os.pathsep.join(map(str, (folder, Path(__file__).parent)))
        options = ("-q", "-p", "turns", "--no-peers", "--seconds=0.05", "--benchmark-quiet")
        process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "benchmarks", *options],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths, "METALRT_TURNS": str(theirs.fileno())},
            pass_fds=[theirs.fileno()],
            stdout=self.log,
            stderr=self.log,
        )
        theirs.close()
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        package, self.rows = self.receive()
        if not Path(package).is_relative_to(folder):
            sys.exit(f"the benchmarks of {folder} imported {package}")

    def receive(self):
        try:
            message = self.link.recv()
        except EOFError:
            self.log.seek(0)
            sys.exit(f"the benchmarks ended early:\n{self.log.read()[-1000:].strip()}")
        if isinstance(message, str) and message != "ready":
            sys.exit(f"a benchmark did not run: {message}")
        return message

    def turn(self):
        self.link.send(True)
        return self.receive()


def _median(timings):
    return median_by(lambda timing: timing.ratio, timings)


def _time_row(sides, seconds):
    """The turn with the median ratio. The sides go first by turns."""
    turns, end = [], time.monotonic() + seconds
    while len(turns) < _LEAST_TURNS or time.monotonic() < end:
        step = (-1) ** len(turns)
        turns.append(Timing(*[side.turn() for side in sides[::step]][::step]))
    return _median(turns)


def time_rows(folders, wanted, seconds):
    """The Timing of each wanted row of the second folder, or None if the first lacks it."""
    with contextlib.ExitStack() as cleanup:
        sides = [Side(folder, cleanup) for folder in folders]
        timings = dict.fromkeys(filter(wanted, sides[1].rows))
        shared = [row for row in timings if row in sides[0].rows]
        for side in sides:
            side.link.send(shared)
        for row in shared:
            for side in sides:
                side.receive()
            timings[row] = _time_row(sides, seconds)
            for side in sides:
                side.link.send(False)
        return timings


def _in_doubt(attempts, limit):
    """Noise can also hide a slowdown, so one attempt clears a row only by a wide margin."""
    if len(attempts) == 1:
        return attempts[0].ratio > (1 + limit) / 2
    slower = sum(timing.ratio > limit for timing in attempts)
    return max(slower, len(attempts) - slower) < _AGREEING


def confirmed(measure, wanted, limit):
    """Each row's median attempt. `measure` takes a test of which rows to time."""
    first = measure(wanted)
    attempts = {row: [timing] for row, timing in first.items() if timing}
    while doubtful := [row for row in attempts if _in_doubt(attempts[row], limit)]:
        for row, timing in measure(doubtful.__contains__).items():
            attempts[row].append(timing)
    return first | {row: _median(timings) for row, timings in attempts.items()}


def verdict(timings, limit):
    """Prints the table, and returns why the comparison fails, if it does."""
    width = max(map(len, timings), default=0)
    for row, timing in timings.items():
        cells = "not in the revision"
        if timing:
            cells = f"{in_units(timing.before):>9} -> {in_units(timing.after):>9}"
            cells += f"  {timing.ratio - 1:+6.1%}{'  SLOWER' * (timing.ratio > limit)}"
        print(f"{row:<{width}}  {cells}")
    compared = list(filter(None, timings.values()))
    if not compared:
        return "nothing was compared: no row of that name is in both"
    if slower := sum(timing.ratio > limit for timing in compared):
        return f"{slower} of {len(compared)} rows are over {limit - 1:.0%} slower"
    return None


def main():
    description = __doc__.partition("\n")[0]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=description)
    parser.add_argument("revision", help="or the folder of another checkout, built in place")
    parser.add_argument("--row", action="append", help="part of a row's name; may be repeated")
    parser.add_argument("--percent", type=float, default=10, help="allowed; default: %(default)s")
    parser.add_argument("--seconds", type=float, default=1, help="a row; default: %(default)s")
    options = parser.parse_args()
    if (other := Path(options.revision).resolve()).joinpath("setup.py").exists():
        folders = other, ROOT
    else:
        folders = built_revision(options.revision), ROOT
        _build(ROOT)

    def wanted(row):
        return any(part.lower() in row.lower() for part in options.row or [""])

    limit = 1 + options.percent / 100
    timings = confirmed(lambda test: time_rows(folders, test, options.seconds), wanted, limit)
    return verdict(timings, limit)


if __name__ == "__main__":
    sys.exit(main())
