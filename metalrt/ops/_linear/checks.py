"""The checks that the products share."""

from typing import Literal

from metalrt._plan.checks import refuse
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt.ops._elementwise.op import ACTIVATIONS
from metalrt.ops._linear import kernels
from metalrt.ops._linear.layout import Packed, Packing

GateActivation = Literal["silu", "gelu_tanh", "clamped_silu"]


def packed(p: Planner, data: Layout, packing: Packing, *axes: str | int) -> Packed:
    """A Weight, whose shape must match `axes` as an array's would."""
    p.match(data._replace(shape=packing.shape), *axes)
    return Packed(data, packing)


def single(p: Planner, data: Layout, packing: Packing, *axes: str | int) -> Packed:
    """As `packed`, where a Weight of several parts will not do."""
    if len(packing.parts) > 1:
        expectation = "not be joined from different types, or from rows that no tile of 16 divides"
        refuse(data, expectation, f"{len(packing.parts)} parts, which only linear takes")
    return packed(p, data, packing, *axes)


def check_input(p: Planner, x: Layout, norm: Layout | None, eps: float) -> None:
    """Names x's last axis K."""
    if not x.shape:
        refuse(x, "have shape [..., K]", [])
    p.match(x, *x.shape[:-1], "K")
    p.match(norm, "K")
    if eps < 0:
        refuse("eps", "not be negative", eps)


def check_gating(
    p: Planner,
    activation: GateActivation,
    limit: float,
    biases: tuple[Layout | None, Layout | None],
    *axes: str,
) -> kernels.Gating:
    """The options of a gated product, whose two biases have the shape `axes`."""
    if limit < 0:
        refuse("limit", "not be negative", limit)
    for bias in biases:
        p.match(bias, *axes)
    gate, up = (bias and near(p, p.matrix(bias)) for bias in biases)
    return kernels.Gating(gate, up, ACTIVATIONS[activation], limit)


def spread(name: str, arrays: object, *members: str) -> tuple[object, ...]:
    """The members of an optional tuple, or None for each."""
    if arrays is None:
        return (None,) * len(members)
    given = tuple(arrays) if isinstance(arrays, tuple | list) else ()
    if len(given) != len(members) or any(array is None for array in given):
        raise TypeError(f"{name} must be ({', '.join(members)}), got {arrays!r:.60}")
    return given


def near(p: Planner, array: Layout) -> Layout:
    """The array, with strides that fit 32 bits."""
    return array if max(array.strides) < 2**31 else p.staged(array)
