"""Rows of a packed matrix, which both `embedding` and `Weight.dequantize` need."""

from typing import Annotated

from metalrt._op import op
from metalrt._plan.declaration import Takes
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._linear import kernels
from metalrt.ops._linear.checks import single
from metalrt.ops._linear.layout import Packing
from metalrt.ops._linear.sources import Bytes

Tokens = Annotated[Layout, Takes(("int32", "int64"))]
_THREADS = 64


@op("embedding", results=("y",))
def look_up(p: Planner, tokens: Tokens, table: Bytes, *, packing: Packing) -> None:
    single(p, table, packing, "N", "K")
    (y,) = p.results(((*tokens.shape, packing.width), "float32"))
    column = p.matrix(
        tokens._replace(shape=(*tokens.shape, 1), byte_strides=(*tokens.byte_strides, 0))
    )
    flat = column._replace(shape=column.shape[:1], byte_strides=column.byte_strides[:1])
    y = p.matrix(y)
    rows, width = y.shape
    params = kernels.RowsParams(flat, y, packing.parts[0].struct(), rows, width)
    if p.target.is_cpu:
        return kernels.cpu_embedding(p, params, table=table)
    groups = rows, ceil_div(width, kernels.BLOCK * _THREADS)
    kernels.embedding_rows(p, params, groups, _THREADS, weight=table)
