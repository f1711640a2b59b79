"""Turns benchmark results into a table of ratios, and a chart.

python -m benchmarks.report RESULTS.json... [--chart FILE.svg]
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import median_by


class Line(NamedTuple):
    """metalrt against one peer. `ours` and `theirs` are the times that the ratio compares."""

    row: str
    ours: float | None
    whole_call: float | None
    peer: str
    theirs: float | None
    target: float | None
    limit: str

    @property
    def ratio(self):
        return self.theirs / self.ours if self.ours and self.theirs else None


def in_units(value):
    if value is None:
        return ""
    unit, scale = ("s", 1) if value >= 1 else ("ms", 1e3) if value >= 1e-3 else ("µs", 1e6)
    return f"{value * scale:.3g} {unit}".replace("1e+03", "1000")


def lines(records):
    """`records` are the `extra_info` of each benchmark."""
    rows = defaultdict(dict)
    for record in records:
        rows[record["row"]][record["contender"]] = record
    for row, contenders in rows.items():
        ours = contenders.pop("metalrt", {})
        for name, peer in contenders.items() or [("", {})]:
            timed = [record for record in (ours, peer) if "seconds" in record]
            whole = peer.get("in_turns") or (ours.get("seconds"), peer.get("seconds"))
            times = whole
            if all(x["device_seconds"] and not x["whole_call"] for x in timed):
                times = ours.get("device_seconds"), peer.get("device_seconds")
            limit = ""
            if "floor" in ours:
                share = ours["floor"] / (ours["device_seconds"] or whole[0])
                limit = f"{share:.0%} of {ours['limit']}"
            label = f"{name} (missing: {peer['missing']})" if "missing" in peer else name
            yield Line(row, times[0], whole[0], label, times[1], peer.get("target"), limit)


def table(records):
    """In Markdown. A ratio is the peer's time over ours."""
    on_gpu = any(record.get("device_seconds") for record in records)
    rows = [["Case", "metalrt", "Whole call", "Peer", "Its time", "Ratio", "Target", "Limit"]]
    rows.append(["---", "--:", "--:", "---", "--:", "--:", "--:", "---"])
    for line in lines(records):
        target = "" if line.target is None else f"{line.target:.3g}"
        if line.target and line.ratio and line.ratio < line.target:
            target += ", **missed**"
        ratio = f"{line.ratio:.3g}" if line.ratio else ""
        times = (in_units(line.ours), in_units(line.whole_call))
        rows.append([line.row, *times, line.peer, in_units(line.theirs), ratio, target, line.limit])
    return ["| " + " | ".join(row if on_gpu else row[:2] + row[3:]) + " |" for row in rows]


def chart(runs, path):
    """The rows that have a target, one panel for each device."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    panels = {name: [x for x in lines(run) if x.target and x.ratio] for name, run in runs.items()}
    heights = [len(panel) + 2 for panel in panels.values()]
    figure = Figure(figsize=(10, 0.24 * sum(heights) + 0.6), layout="constrained")
    grid = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)
    for (axes,), (name, panel) in zip(grid, panels.items(), strict=True):
        places = range(len(panel))
        colours = ["#2a7ab0" if x.ratio >= x.target else "#d9822b" for x in panel]
        axes.barh(places, [x.ratio - 1 for x in panel], left=1, color=colours)
        axes.plot([x.target for x in panel], places, "k|", markersize=11)
        axes.set_yticks(places, [f"{x.row} / {x.peer}" for x in panel], fontsize=8)
        axes.set(title=name, xscale="log", ylim=(len(panel) - 0.4, -0.6))
        axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("Peer's time over metalrt's. A tick marks the target; orange misses it.")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "metalrt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _score(records):
    line = next(lines(records))
    return line.ratio or -(line.ours or 0)


def merged(runs):
    """The records of each device. A row that several runs have comes from the median one."""
    versions = defaultdict(list)
    for run in runs:
        rows = defaultdict(list)
        for record in (benchmark["extra_info"] for benchmark in run):
            rows[record["device"], record["row"]].append(record)
        for key, records in rows.items():
            versions[key].append(records)
    devices = defaultdict(list)
    for (device, _), candidates in versions.items():
        devices[device] += median_by(_score, candidates)
    return devices


def _read(path):
    results = json.loads(path.read_text())
    return results["benchmarks"] + [{"extra_info": x} for x in results.get("untimed_peers", ())]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="from --benchmark-json")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    runs = merged(map(_read, options.results))
    for device, records in runs.items():
        print(f"\n### {device}\n", *table(records), sep="\n")
    if options.chart:
        chart(runs, options.chart)


if __name__ == "__main__":
    main()
