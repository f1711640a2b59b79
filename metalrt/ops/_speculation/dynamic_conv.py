"""DFlash 2's convolution over a block, whose taps vary with the row. Only its drafter uses it."""

from typing import Annotated

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._speculation import kernels

_THREADS = 128
_Float32 = Annotated[Layout, Takes(("float32",))]


@op("dynamic_conv", results=("y",))
def _dynamic_conv(
    p: Planner, x: _Float32, base: _Float32, delta: _Float32, residual: _Float32 | None
) -> None:
    lanes, rows, width = p.match(x, "L", "R", "D")
    taps, _ = p.match(base, "taps", "D")
    *_, groups = p.match(delta, "L", "R", "taps", "groups")
    p.match(residual, "L", "R", "D")
    if not groups or width % groups:
        refuse(delta, f"have a number of groups that divides D = {width}", groups)
    (y,) = p.results((x.shape, "float32"))
    params = kernels.DynamicConvParams(
        x=p.dense_rows(x),
        residual=residual and p.dense_rows(residual),
        y=p.dense_rows(y),
        base=p.dense_rows(base),
        delta=delta,
        lanes=lanes,
        rows=rows,
        width=width,
        taps=taps,
        group=width // groups,
    )
    if p.target.is_cpu:
        kernels.cpu_dynamic_conv(p, params)
    else:
        kernels.dynamic_conv(p, params, (ceil_div(width, _THREADS), rows, lanes), _THREADS)


def dynamic_conv(
    x: A, base: Array, delta: Array, *, residual: Array | None = None, out: A | None = None
) -> A:
    """y[t, c] = residual[t, c] + the sum over o of (base[o, c] + delta[t, o, g]) * x[t - o, c].

    `x` is [L, R, D], and zero before row 0. `base` is [taps, D], and `delta` [L, R, taps, groups],
    where g is the group of adjacent channels that c lies in.
    """
    return _dynamic_conv.run((x, base, delta, residual), (), out)
