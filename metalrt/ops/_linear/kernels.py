"""Written by scripts/kernels from the sources of family `linear`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout

BLOCK: Final = 32
CODES_4: Final = 0
CODES_5: Final = 2
CODES_6: Final = 3
CODES_8: Final = 4
CODES_BF16: Final = 6
CODES_F16: Final = 5
CODES_F32: Final = 7
CODES_TABLE: Final = 1
FORMAT_FLOATS: Final = 0
FORMAT_IQ3_S: Final = 6
FORMAT_IQ4_XS: Final = 7
FORMAT_MLX: Final = 8
FORMAT_Q2_K: Final = 2
FORMAT_Q3_K: Final = 3
FORMAT_Q4_K_OR_Q5_K: Final = 4
FORMAT_Q6_K: Final = 5
FORMAT_SMALL_BLOCKS: Final = 1
MAX_PARTS: Final = 8
TILE_ROWS: Final = 16

class WeightLayout(NamedTuple):
    codes: int = 0
    affine: int = 0
    subs: int = 0
    group_shift: int = 0
    scale_dtype: int = 0
    head_bytes: int = 0
    group_bytes: int = 0

class WeightPart(NamedTuple):
    offset: int = 0
    tile_bytes: int = 0
    first_row: int = 0
    rows: int = 0
    first_tile: int = 0
    layout: WeightLayout = WeightLayout()
    tiles: int = 0

class PackParams(NamedTuple):
    data: Layout | None = None
    scales: Layout | None = None
    minimums: Layout | None = None
    part: WeightPart = WeightPart()
    first_tile: int = 0
    tiles: int = 0
    row_bytes: int = 0
    span_bytes: int = 0
    format: int = 0
    float_dtype: int = 0

class RowsParams(NamedTuple):
    tokens: Layout | None = None
    y: Layout | None = None
    table: WeightPart = WeightPart()
    rows: int = 0
    width: int = 0

class ProductsParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    bias: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    parts: tuple[WeightPart, ...] = (WeightPart(),) * 8
    up: WeightPart = WeightPart()
    part_count: int = 0
    rows: int = 0
    width: int = 0
    eps: float = 0

class FeedForwardParts(NamedTuple):
    gate: WeightPart = WeightPart()
    up: WeightPart = WeightPart()
    down: WeightPart = WeightPart()

class ExpertsParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    vector: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    router: WeightPart = WeightPart()
    routed: FeedForwardParts = FeedForwardParts()
    shared: FeedForwardParts = FeedForwardParts()
    rows: int = 0
    width: int = 0
    k: int = 0
    normalize: int = 0
    eps: float = 0

def cpu_embedding(p: Dispatches, params: RowsParams, *, table: Layout | None) -> None:
    pointers = [params.tokens, table, params.y]
    p.call("embedding", params, pointers, [2])

def cpu_experts(p: Dispatches, params: ExpertsParams, *, router: Layout | None, gate: Layout | None,
        up: Layout | None, down: Layout | None, shared_gate: Layout | None,
        shared_up: Layout | None, shared_down: Layout | None) -> None:
    pointers = [params.x, params.norm, router, gate, up, down, shared_gate, shared_up, shared_down,
        params.vector, params.residual, params.y]
    p.call("experts", params, pointers, [11])

def cpu_pack_weight(p: Dispatches, params: PackParams, *, packed: Layout | None) -> None:
    pointers = [params.data, params.scales, params.minimums, packed]
    p.call("pack_weight", params, pointers, [3])

def cpu_products(p: Dispatches, params: ProductsParams, *, weight: Layout | None,
        up: Layout | None) -> None:
    pointers = [params.x, params.norm, weight, up, params.bias, params.residual, params.y]
    p.call("products", params, pointers, [6])
