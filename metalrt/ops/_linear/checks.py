"""The checks that the products share."""

from metalrt._plan.checks import refuse
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt.ops._linear.layout import Packed, Packing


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
