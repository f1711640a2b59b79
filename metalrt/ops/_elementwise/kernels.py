"""Written by scripts/kernels from the sources of family `elementwise`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout

ACTIVATION_CLAMPED_SILU: Final = 6
ACTIVATION_GELU_TANH: Final = 2
ACTIVATION_NONE: Final = 0
ACTIVATION_SIGMOID: Final = 3
ACTIVATION_SIGNED_SQRT: Final = 5
ACTIVATION_SILU: Final = 1
ACTIVATION_TANH: Final = 4

class ElementwiseParams(NamedTuple):
    x: Layout | None = None
    times: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    x_step: int = 0
    times_step: int = 0
    shape: tuple[int, ...] = ()
    terms: int = 0
    sums_rows: int = 0
    activation: int = 0
    input_scale: float = 0
    scale: float = 0
    offset: float = 0

def elementwise(p: Dispatches, params: ElementwiseParams, groups: Grid, threads: int, *,
        terms: Layout | None, factors: Layout | None) -> None:
    pointers = [terms, factors, params.residual, params.y]
    p.launch("elementwise", [], params, pointers, groups, threads)

def cpu_elementwise(p: Dispatches, params: ElementwiseParams, *, terms: Layout | None,
        factors: Layout | None) -> None:
    pointers = [terms, factors, params.residual, params.y]
    p.on_cpu("elementwise", params, pointers, [3])
