"""Random numbers that depend on a seed and a position alone, so that a device needs no state."""

from collections.abc import Sequence
from typing import Annotated, overload

import numpy as np

from metalrt._core.buffer import Buffer
from metalrt._op import op
from metalrt._plan.checks import per_item, refuse, within
from metalrt._plan.declaration import SmallInts, Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._sampling import kernels

_THREADS = 128


@op("uniforms", results=("values",))
def _uniforms(
    p: Planner,
    seeds: Annotated[Layout, Takes(("int32", "int64"))],
    positions: SmallInts,
    *,
    count: int,
) -> None:
    if seeds.ndim > 1:
        refuse(seeds, "be a number or have shape [L]", list(seeds.shape))
    lanes = (*seeds.shape, *positions.shape, 1)[0]
    per_item(positions, lanes)
    within("count", count, 0, (2**31 - 1) // max(lanes, 1))
    (values,) = p.results(((lanes, count), "float32"))
    params = kernels.UniformsParams(
        seeds=seeds, positions=positions, values=values, lanes=lanes, draws=count
    )
    if p.target.is_cpu:
        kernels.cpu_uniforms(p, params)
    else:
        kernels.uniforms_fill(p, params, ceil_div(values.size, _THREADS), _THREADS)


def _seed_array(seeds: object, like: object) -> Array:
    """Numbers as an array, since a call's first argument says where it runs."""
    given = np.asarray(seeds)
    if given.size and given.dtype.kind not in "iu":
        raise TypeError(f"uniforms: seeds must hold integers of up to 64 bits, got {seeds!r:.60}")
    wide = given.astype(np.int64)
    return like.device.array(wide, "int64", storage=like.storage) if type(like) is Buffer else wide


@overload
def uniforms(seeds: A, positions: Ints, count: int, *, out: A | None = None) -> A: ...
@overload
def uniforms(seeds: Ints, positions: A, count: int, *, out: A | None = None) -> A: ...
@overload
def uniforms(seeds: Ints, positions: Ints, count: int, *, out: A) -> A: ...
@overload
def uniforms(seeds: Ints, positions: Ints, count: int) -> Array: ...
def uniforms(seeds: Ints, positions: Ints, count: int, *, out: Array | None = None) -> Array:
    """Returns float32 [L, count] in [0, 1): the first `count` draws of each seed at its position.

    `seeds` is int32 or int64, and `positions` int32. Each is a number or [L]. A draw has the same
    bits on every device, and is independent of that of any other seed, position or column.
    """
    if isinstance(seeds, int | float | np.generic | Sequence):
        seeds = _seed_array(seeds, positions if hasattr(positions, "shape") else out)
    return _uniforms.run((seeds, positions), (count,), out)
