"""Written by scripts/kernels from the sources of family `norm`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout

MOST_SIMDS: Final = 8

class NormParams(NamedTuple):
    x: Layout | None = None
    y: Layout | None = None
    weight: Layout | None = None
    residual: Layout | None = None
    rows: int = 0
    width: int = 0
    gains: int = 0
    eps: float = 0
    scale: float = 0

def rms_norm(p: Dispatches, params: NormParams, groups: Grid, threads: int, *, T: str,
        Plain: bool) -> None:
    pointers = [params.x, params.weight, params.residual, params.y]
    p.launch("rms_norm", [T, Plain], params, pointers, groups, threads)

def cpu_rms_norm(p: Dispatches, params: NormParams) -> None:
    pointers = [params.x, params.weight, params.residual, params.y]
    p.on_cpu("rms_norm", params, pointers, [3])
