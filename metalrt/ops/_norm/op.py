"""The RMS norm over the last axis."""

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._norm import kernels

_MAX_WIDTH = 2**30
_SHORT_ROW = 256  # which one SIMD group takes


@op("rms_norm", results=("y",))
def _rms_norm(p: Planner, x: Floats, weight: Floats, *, eps: float) -> None:
    if not x.shape or x.shape[-1] > _MAX_WIDTH:
        refuse(x, f"have shape [..., D] with D at most {_MAX_WIDTH}", list(x.shape))
    p.match(weight, x.shape[-1])
    if eps < 0:
        refuse("eps", "not be negative", eps)
    (y,) = p.results((x.shape, x.dtype))

    x, y = (p.matrix(p.dense_rows(array)) for array in (x, y))
    rows, width = x.shape
    params = kernels.NormParams(x=x, y=y, weight=weight, rows=rows, width=width, eps=eps)
    if p.target.is_cpu:
        kernels.cpu_rms_norm(p, params)
    else:
        threads = 32 if width <= _SHORT_ROW else 32 * kernels.MOST_SIMDS
        kernels.rms_norm(p, params, rows, threads, T=x.dtype)


def rms_norm(x: A, weight: Array, *, eps: float = 1e-6, out: A | None = None) -> A:
    """Returns weight * x / sqrt(mean(x ** 2) + eps) over the last axis, in x's dtype.

    `x` is [..., D] and `weight` [D], of any float types. The arithmetic is float32.
    """
    return _rms_norm.run((x, weight), (eps,), out)
