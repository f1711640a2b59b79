"""The RMS norm over the last axis."""

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._norm import kernels

_MAX_WIDTH = 2**30


@op("rms_norm", results=("y",))
def _rms_norm(
    p: Planner,
    x: Floats,
    weight: Floats | None,
    residual: Floats | None,
    *,
    eps: float,
    scale: float,
) -> None:
    if not x.shape or x.shape[-1] > _MAX_WIDTH:
        refuse(x, f"have shape [..., D] with D at most {_MAX_WIDTH}", list(x.shape))
    p.match(weight, *x.shape[-2 if weight and weight.ndim == 2 else -1 :])
    p.match(residual, *x.shape)
    if eps < 0:
        refuse("eps", "not be negative", eps)
    (y,) = p.results((x.shape, x.dtype), over=("x", "residual"))

    x, y = (p.matrix(p.dense_rows(array)) for array in (x, y))
    weight, residual = (array and p.matrix(array) for array in (weight, residual))
    (rows, width), gains = x.shape, weight.shape[0] if weight else 1
    params = kernels.NormParams(x, y, weight, residual, rows, width, gains, eps, scale)
    if p.target.is_cpu:
        kernels.cpu_rms_norm(p, params)
    else:
        simds = next((n for n in (1, 8) if width <= 128 * n * kernels.HELD), kernels.MOST_SIMDS)
        alike = all(a.aligned and a.dtype == x.dtype for a in (x, y, weight, residual) if a)
        kind = x.dtype.upper() if alike and width % 4 == 0 else "ANY_FLOAT"
        kernels.rms_norm(p, params, rows, 32 * simds, Type=kind)


def rms_norm(
    x: A,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    residual: Array | None = None,
    scale: float = 1.0,
    out: A | None = None,
) -> A:
    """Returns scale * (residual + weight * x / sqrt(mean(x ** 2) + eps)), in x's dtype.

    The mean is over the last axis of x [..., D]. `weight` is [D], or [C, D] for x [..., C, D], and
    `residual` has x's shape. `out` may be x or `residual`. The arithmetic is float32.
    """
    return _rms_norm.run((x, weight, residual), (eps, scale), out)
