"""Written by scripts/kernels from the sources of family `norm`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

HELD: Final = 3
MOST_SIMDS: Final = 16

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

@shader(NormParams)
def rms_norm(*, Type: int | str) -> None: ...

@cpu_kernel(NormParams, "x", "weight", "residual", "y!")
def cpu_rms_norm() -> None: ...
