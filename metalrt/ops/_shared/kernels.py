"""Written by scripts/kernels from the sources of family `common`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

class BatchParams(NamedTuple):
    offsets: Layout | None = None
    lengths: Layout | None = None
    slots: Layout | None = None
    fresh: Layout | None = None
    keep: Layout | None = None
    sequences: int = 0
    tokens: int = 0
    max_tokens: int = 0
    pool: int = 0
    all_fresh: int = 0
    skipped: int = 0
