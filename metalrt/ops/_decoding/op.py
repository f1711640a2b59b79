"""Takes a round's tokens into its lanes, so that the next round needs nothing from the host."""

from typing import Annotated

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import SmallInts, Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import Array
from metalrt.ops._decoding import kernels

# The words of a lane and of a report, which shaders/decoding/params.h describes.
TOKEN, SLOT, POSITION = kernels.LANE_TOKEN, kernels.LANE_SLOT, kernels.LANE_POSITION
REMAINING, TURN = kernels.LANE_REMAINING, kernels.LANE_TURN
KEPT, KEPT_SLOT, LANE_WORDS = kernels.LANE_KEPT, kernels.LANE_KEPT_SLOT, kernels.LANE_WORDS
COUNT, ADVICE, REPORT_WORDS = kernels.REPORT_COUNT, kernels.REPORT_ADVICE, kernels.REPORT_WORDS

_Table = Annotated[Layout, Takes(("int32",), state=True)]
_THREADS = 64


@op("advance", results=())
def _advance(
    p: Planner,
    lanes: _Table,
    tokens: SmallInts,
    stops: _Table,
    advice: SmallInts | None,
    counts: _Table | None,
    notes: SmallInts | None,
    reports: _Table,
    *,
    vocabulary: int,
) -> None:
    count, _ = p.match(lanes, "L", LANE_WORDS)
    _, rows = p.match(tokens, "L", "R")
    p.match(stops, "L", ceil_div(vocabulary, 32))
    p.match(advice, "L")
    p.match(counts, "L", vocabulary)
    slots, _, words = p.match(reports, "slots", 2, "words")
    width = p.match(notes, "L", "R", "width")[2] if notes else 0
    if words < REPORT_WORDS + rows * (1 + width):
        refuse(reports, f"have room for {rows} tokens", list(reports.shape))
    for table in filter(None, (lanes, stops, counts, reports)):
        if not table.unit_stride(-1):
            refuse(table, "have dense rows", f"byte strides {table.byte_strides}")
    p.results(states=[lanes, counts, reports])

    arrays = (
        lanes,
        p.dense_rows(tokens),
        stops,
        advice,
        counts,
        notes and p.dense_rows(notes),
        reports,
    )
    params = kernels.AdvanceParams(*arrays, count, rows, vocabulary, slots, width)
    if p.target.is_cpu:
        kernels.cpu_advance_lanes(p, params)
    else:
        kernels.advance_lanes(p, params, ceil_div(count, _THREADS), _THREADS)


def advance(
    lanes: Array,
    tokens: Array,
    stops: Array,
    reports: Array,
    *,
    vocabulary: int,
    advice: Array | None = None,
    counts: Array | None = None,
    notes: Array | None = None,
    out: None = None,
) -> None:
    """Each live lane emits its `tokens`, up to a -1, a stop token or its last allowed one.

    They go to its slot's next report, with its `advice` and their `notes`, and add to `counts`. A
    lane that stops, has no more allowed, or emits nothing becomes padding. Live slots must differ.
    """
    _advance.run((lanes, tokens, stops, advice, counts, notes, reports), (vocabulary,), out)
