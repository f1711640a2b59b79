"""Written by scripts/kernels from the sources of family `decoding`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

LANE_KEPT: Final = 5
LANE_KEPT_SLOT: Final = 6
LANE_POSITION: Final = 2
LANE_REMAINING: Final = 3
LANE_SLOT: Final = 1
LANE_TOKEN: Final = 0
LANE_TURN: Final = 4
LANE_WORDS: Final = 7
REPORT_ADVICE: Final = 1
REPORT_COUNT: Final = 0
REPORT_WORDS: Final = 2

class AdvanceParams(NamedTuple):
    lanes: Layout | None = None
    tokens: Layout | None = None
    stops: Layout | None = None
    advice: Layout | None = None
    counts: Layout | None = None
    notes: Layout | None = None
    reports: Layout | None = None
    count: int = 0  # type: ignore[assignment]
    rows: int = 0
    vocabulary: int = 0
    slots: int = 0
    width: int = 0

@shader(AdvanceParams)
def advance_lanes() -> None: ...

@cpu_kernel(AdvanceParams, "lanes!", "tokens", "stops", "advice", "counts!", "notes", "reports!")
def cpu_advance_lanes() -> None: ...
