"""Written by scripts/kernels from the sources of family `attention`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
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

def block_keys(p: Dispatches, params: AttentionParams, groups: Grid, threads: int) -> None:
    pointers = [params.q, params.k, params.frequencies, params.q_norm, params.k_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, params.key_cache, params.y]
    p.launch("block_keys", [], params, pointers, groups, threads)

def attention_finish(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *,
        Dim: int | str, Step: bool, sums: Layout | None, stats: Layout | None) -> None:
    pointers = [params.gate, params.sinks, params.start_pos, params.batch.offsets,
        params.batch.lengths, params.batch.slots, sums, stats, params.y]
    p.launch("attention_finish", [Dim, Step], params, pointers, groups, threads)

def attention_prepare(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *,
        Dim: int | str, stored_keys: Layout | None, stored_values: Layout | None,
        zeroed: Layout | None) -> None:
    pointers = [params.q, params.k, params.v, params.frequencies, params.q_norm, params.k_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, stored_keys, stored_values, params.queries, zeroed]
    p.launch("attention_prepare", [Dim], params, pointers, groups, threads)

def attention_tiles(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *, T: str,
        Steps: int | str, Width: int | str, RowTiles: int | str, KeyTiles: int | str,
        Simds: int | str, Stages: int | str, Held: bool, Ahead: bool, Dim: int | str,
        sums: Layout | None, stats: Layout | None) -> None:
    pointers = [params.queries, params.key_cache, params.value_cache, params.gate, params.sinks,
        params.start_pos, params.page_table, params.blocks, params.batch.offsets,
        params.batch.lengths, params.batch.slots, sums, stats]
    p.launch("attention_tiles",
        [T, Steps, Width, RowTiles, KeyTiles, Simds, Stages, Held, Ahead, Dim],
        params, pointers, groups, threads)

def attention_vector(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *,
        Type: int | str, Depth: int | str, Dim: int | str, Rows: int | str, Step: bool,
        stored_keys: Layout | None, stored_values: Layout | None, sums: Layout | None,
        stats: Layout | None) -> None:
    pointers = [params.q, params.k, params.v, params.key_cache, params.value_cache,
        params.frequencies, params.q_norm, params.k_norm, params.start_pos, params.page_table,
        params.blocks, params.batch.offsets, params.batch.lengths, params.batch.slots, stored_keys,
        stored_values, sums, stats]
    p.launch("attention_vector", [Type, Depth, Dim, Rows, Step], params, pointers, groups, threads)

def cpu_attention(p: Dispatches, params: AttentionParams) -> None:
    pointers = [params.q, params.k, params.v, params.gate, params.frequencies, params.q_norm,
        params.k_norm, params.sinks, params.start_pos, params.page_table, params.blocks,
        params.batch.offsets, params.batch.lengths, params.batch.slots, params.key_cache,
        params.value_cache, params.y]
    p.on_cpu("attention", params, pointers, [14, 15, 16])

def cpu_block_keys(p: Dispatches, params: AttentionParams) -> None:
    pointers = [params.q, params.k, params.frequencies, params.q_norm, params.k_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, params.key_cache, params.y]
    p.on_cpu("block_keys", params, pointers, [10, 11])
