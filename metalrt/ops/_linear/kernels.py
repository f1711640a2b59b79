"""Written by scripts/kernels from the sources of family `linear`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout

BAND: Final = 8
BLOCK: Final = 32
CODES_2: Final = 0
CODES_3: Final = 1
CODES_4: Final = 2
CODES_5: Final = 4
CODES_6: Final = 5
CODES_8: Final = 6
CODES_BF16: Final = 10
CODES_F16: Final = 9
CODES_F32: Final = 11
CODES_FP4: Final = 8
CODES_ODD: Final = 7
CODES_TABLE: Final = 3
DIRECT: Final = 1
DIRECT_GATED: Final = 2
FORMAT_FLOATS: Final = 0
FORMAT_IQ3_S: Final = 6
FORMAT_IQ4_XS: Final = 7
FORMAT_MLX: Final = 9
FORMAT_MXFP4: Final = 8
FORMAT_Q2_K: Final = 2
FORMAT_Q3_K: Final = 3
FORMAT_Q4_K_OR_Q5_K: Final = 4
FORMAT_Q6_K: Final = 5
FORMAT_SMALL_BLOCKS: Final = 1
MAX_PARTS: Final = 8
MOE_SIMDS: Final = 9
MOST_SIMDS: Final = 8
MOST_SORTED_EXPERTS: Final = 4096
STEP: Final = 256
THROUGH_MEMORY: Final = 0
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

class Gating(NamedTuple):
    gate_bias: Layout | None = None
    up_bias: Layout | None = None
    activation: int = 0
    limit: float = 0

class RowsParams(NamedTuple):
    tokens: Layout | None = None
    y: Layout | None = None
    table: WeightPart = WeightPart()
    rows: int = 0
    width: int = 0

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

class ProductsParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    bias: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    parts: tuple[WeightPart, ...] = (WeightPart(),) * 8
    up: WeightPart = WeightPart()
    gating: Gating = Gating()
    part_count: int = 0
    rows: int = 0
    width: int = 0
    eps: float = 0

class FeedForwardParts(NamedTuple):
    gate: WeightPart = WeightPart()
    up: WeightPart = WeightPart()
    down: WeightPart = WeightPart()

class RouterParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    bias: Layout | None = None
    scales: Layout | None = None
    router: WeightPart = WeightPart()
    rows: int = 0
    width: int = 0
    k: int = 0
    normalize: int = 0
    eps: float = 0

class ExpertsParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    vector: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    down_bias: Layout | None = None
    routed: FeedForwardParts = FeedForwardParts()
    shared: FeedForwardParts = FeedForwardParts()
    gating: Gating = Gating()
    rows: int = 0
    width: int = 0
    experts: int = 0
    k: int = 0
    eps: float = 0

class ProductParams(NamedTuple):
    rows: int = 0
    width: int = 0
    units: int = 0
    splits: int = 0
    gated: int = 0
    part_count: int = 0
    experts: int = 0
    repeats: int = 0
    y_bands: int = 0
    eps: float = 0
    x: Layout | None = None
    norm: Layout | None = None
    bias: Layout | None = None
    residual: Layout | None = None
    y: Layout | None = None
    gating: Gating = Gating()
    parts: tuple[WeightPart, ...] = (WeightPart(),) * 8

class BandParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    rows: int = 0
    width: int = 0
    bands: int = 0
    indexed: int = 0
    gathers: int = 0
    eps: float = 0

class RouteParams(NamedTuple):
    x: Layout | None = None
    norm: Layout | None = None
    vector: Layout | None = None
    scales: Layout | None = None
    width: int = 0
    experts: int = 0
    k: int = 0
    normalize: int = 0
    eps: float = 0

class SortParams(NamedTuple):
    pairs: int = 0
    k: int = 0
    experts: int = 0
    group_rows: int = 0
    groups: int = 0

class MixParams(NamedTuple):
    residual: Layout | None = None
    y: Layout | None = None
    hidden: Layout | None = None
    shared_hidden: Layout | None = None
    bias: Layout | None = None
    part: WeightPart = WeightPart()
    shared_part: WeightPart = WeightPart()
    width: int = 0
    shared_width: int = 0
    experts: int = 0
    k: int = 0

@shader(RowsParams)
def embedding_rows(*, weight: Layout | None) -> None: ...

@shader(BandParams)
def make_bands(*, Floats: bool, sources: Layout | None, bands: Layout | None) -> None: ...

@shader(ProductParams)
def gemm(*, Set: int | str, Known: int | str, Plain: bool, Span: int | str, Bands: int | str,
        Finish: int | str, bands: Layout | None, weight: Layout | None, up: Layout | None,
        ids: Layout | None) -> None: ...

@shader(ProductParams)
def gemv(*, Set: int | str, Known: int | str, Plain: bool, Rows: int | str, Early: bool,
        Ahead: bool, Shared: bool, weight: Layout | None, up: Layout | None, ids: Layout | None,
        shared_gate: Layout | None, shared_up: Layout | None) -> None: ...

@shader(RouteParams)
def moe_route(*, Held: int | str, logits: Layout | None, chosen: Layout | None,
        shares: Layout | None, shared_shares: Layout | None) -> None: ...

@shader(SortParams)
def moe_sort(*, chosen: Layout | None, slots: Layout | None, sources: Layout | None,
        experts: Layout | None) -> None: ...

@shader(MixParams)
def moe_mix(*, slots: Layout | None, shares: Layout | None,
        shared_shares: Layout | None) -> None: ...

@shader(MixParams)
def moe_down(*, Set: int | str, Known: int | str, Ahead: bool, weight: Layout | None,
        shared_weight: Layout | None, chosen: Layout | None, shares: Layout | None,
        shared_shares: Layout | None) -> None: ...

@cpu_kernel(RowsParams, "tokens", "table", "y!")
def cpu_embedding(*, table: Layout | None) -> None: ...

@cpu_kernel(ExpertsParams, "x", "norm", "chosen", "shares", "gate", "up", "down", "gate_bias",
        "up_bias", "down_bias", "shared_gate", "shared_up", "shared_down", "vector", "residual",
        "y!")
def cpu_experts(*, chosen: Layout | None, shares: Layout | None, gate: Layout | None,
        up: Layout | None, down: Layout | None, shared_gate: Layout | None,
        shared_up: Layout | None, shared_down: Layout | None) -> None: ...

@cpu_kernel(PackParams, "data", "scales", "minimums", "packed!")
def cpu_pack_weight(*, packed: Layout | None) -> None: ...

@cpu_kernel(ProductsParams, "x", "norm", "weight", "up", "bias", "gate_bias", "up_bias", "residual",
        "y!")
def cpu_products(*, weight: Layout | None, up: Layout | None) -> None: ...

@cpu_kernel(RouterParams, "x", "norm", "router", "bias", "scales", "chosen!", "shares!")
def cpu_route(*, router: Layout | None, chosen: Layout | None, shares: Layout | None) -> None: ...
