"""The family's plans on a GPU. Arrays come checked, and as matrices."""

from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._linear import kernels
from metalrt.ops._linear.gpu_moe import moe
from metalrt.ops._linear.gpu_products import add_product, readable_input
from metalrt.ops._linear.layout import Packed

__all__ = ["embedding", "linear", "moe", "swiglu"]

_EMBEDDING_THREADS = 64


def embedding(p: Planner, tokens: Layout, table: Packed, y: Layout) -> None:
    (part,), (rows, width) = table.packing.parts, y.shape
    params = kernels.EmbeddingGpuParams(tokens, y, part.struct(), width, tokens.dtype == "int64")
    groups = rows, ceil_div(width, kernels.BLOCK * _EMBEDDING_THREADS)
    kernels.embedding_rows(p, params, groups, _EMBEDDING_THREADS, weight=table.data)


def linear(
    p: Planner,
    x: Layout,
    weight: Packed,
    y: Layout,
    *,
    bias: Layout | None,
    residual: Layout | None,
    norm: Layout | None,
    eps: float,
) -> None:
    add_product(p, readable_input(p, x, norm, eps), weight, y, bias=bias, residual=residual)


def swiglu(
    p: Planner, x: Layout, gate: Packed, up: Packed, y: Layout, *, norm: Layout | None, eps: float
) -> None:
    add_product(p, readable_input(p, x, norm, eps), gate, y, up=up)
