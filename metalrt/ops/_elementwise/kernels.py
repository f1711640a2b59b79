"""Written by scripts/kernels from the sources of family `elementwise`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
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

@shader(ElementwiseParams)
def elementwise(*, terms: Layout | None, factors: Layout | None) -> None: ...

@cpu_kernel(ElementwiseParams, "terms", "factors", "residual", "y!")
def cpu_elementwise(*, terms: Layout | None, factors: Layout | None) -> None: ...
