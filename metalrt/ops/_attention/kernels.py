"""Written by scripts/kernels from the sources of family `attention`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import cpu_kernel, shader
from metalrt._plan.layout import Layout
from metalrt.ops._shared.kernels import BatchParams

FINISH_AHEAD: Final = 8
MAX_HEADS: Final = 8192
MAX_HEAD_DIM: Final = 512
MAX_START: Final = 1073741823
SLICE: Final = 256
VECTOR_SIMDS: Final = 4

class AttentionParams(NamedTuple):
    q: Layout | None = None
    gate: Layout | None = None
    y: Layout | None = None
    k: Layout | None = None
    v: Layout | None = None
    key_cache: Layout | None = None
    value_cache: Layout | None = None
    start_pos: Layout | None = None
    page_table: Layout | None = None
    frequencies: Layout | None = None
    q_norm: Layout | None = None
    k_norm: Layout | None = None
    sinks: Layout | None = None
    blocks: Layout | None = None
    batch: BatchParams = BatchParams()
    heads: int = 0
    kv_heads: int = 0
    group: int = 0
    dim: int = 0
    pitch: int = 0
    pool: int = 0
    page_size: int = 0
    capacity: int = 0
    page_shift: int = 0
    causal: int = 0
    window: int = 0
    listed: int = 0
    block_size: int = 0
    turned: int = 0
    interleaved: int = 0
    v_norm: int = 0
    first_key: int = 0
    scale: float = 0
    rope_scale: float = 0
    eps: float = 0
    stepping: int = 0
    queries: Layout | None = None
    span: int = 0
    spans: int = 0
    members: int = 0
    splits: int = 0
    split_shift: int = 0
    spans_per_row: int = 0
    last_split: int = 0
    share: int = 0
    parts: int = 0
    direct: int = 0
    way_shift: int = 0
    page_units: int = 0
    row_units: int = 0
    head_units: int = 0
    apart: int = 0
    whole_quads: int = 0
    members_inverse: int = 0
    parts_inverse: int = 0
    inverse_dim: float = 0

@shader(AttentionParams)
def block_keys() -> None: ...

@shader(AttentionParams)
def attention_finish(*, Dim: int | str, Step: bool, sums: Layout | None,
        stats: Layout | None) -> None: ...

@shader(AttentionParams)
def attention_prepare(*, Dim: int | str, stored_keys: Layout | None, stored_values: Layout | None,
        zeroed: Layout | None) -> None: ...

@shader(AttentionParams)
def attention_tiles(*, T: str, Steps: int | str, Width: int | str, RowTiles: int | str,
        KeyTiles: int | str, Simds: int | str, Stages: int | str, Held: bool, Ahead: bool,
        Dim: int | str, sums: Layout | None, stats: Layout | None) -> None: ...

@shader(AttentionParams)
def attention_vector(*, Type: int | str, Depth: int | str, Dim: int | str, Rows: int | str,
        Step: bool, stored_keys: Layout | None, stored_values: Layout | None, sums: Layout | None,
        stats: Layout | None) -> None: ...

@cpu_kernel(AttentionParams, "q", "k", "v", "gate", "frequencies", "q_norm", "k_norm", "sinks",
        "start_pos", "page_table", "blocks", "offsets", "lengths", "slots", "key_cache!",
        "value_cache!", "y!")
def cpu_attention() -> None: ...

@cpu_kernel(AttentionParams, "q", "k", "frequencies", "q_norm", "k_norm", "start_pos", "page_table",
        "offsets", "lengths", "slots", "key_cache!", "y!")
def cpu_block_keys() -> None: ...
