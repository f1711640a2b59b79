"""Written by scripts/kernels from the sources of family `attention`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout
from metalrt.ops._shared.kernels import BatchParams

MAX_HEADS: Final = 8192
MAX_HEAD_DIM: Final = 256
MAX_START: Final = 1073741823
STAGE_KEYS: Final = 32
STEP_TOKENS: Final = 16
VECTOR_ROWS: Final = 4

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
    turned: int = 0
    interleaved: int = 0
    scale: float = 0
    rope_scale: float = 0
    eps: float = 0
    first_token: int = 0
    span: int = 0
    row_groups: int = 0
    splits: int = 0
    split_shift: int = 0
    stepping: int = 0
    page_units: int = 0
    row_units: int = 0
    head_units: int = 0
    apart: int = 0
    whole_quads: int = 0
    group_inverse: int = 0
    kv_heads_inverse: int = 0
    inverse_dim: float = 0

def attention_finish(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *,
        Simds: int | str, queries: Layout | None, sums: Layout | None,
        stats: Layout | None) -> None:
    pointers = [params.k, params.v, params.gate, params.frequencies, params.k_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, queries, sums, stats, params.key_cache, params.value_cache, params.y]
    p.launch("attention_finish", [Simds], params, pointers, groups, threads)

def attention_store(p: Dispatches, params: AttentionParams, groups: Grid, threads: int) -> None:
    pointers = [params.k, params.v, params.frequencies, params.k_norm, params.start_pos,
        params.page_table, params.batch.offsets, params.batch.lengths, params.batch.slots,
        params.key_cache, params.value_cache]
    p.launch("attention_store", [], params, pointers, groups, threads)

def attention_tiles(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *, T: str,
        Steps: int | str, Width: int | str, Ahead: bool, queries: Layout | None,
        sums: Layout | None, stats: Layout | None) -> None:
    pointers = [params.q, params.key_cache, params.value_cache, params.frequencies, params.q_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, queries, sums, stats]
    p.launch("attention_tiles", [T, Steps, Width, Ahead], params, pointers, groups, threads)

def attention_vector(p: Dispatches, params: AttentionParams, groups: Grid, threads: int, *,
        Type: int | str, Depth: int | str, queries: Layout | None, sums: Layout | None,
        stats: Layout | None) -> None:
    pointers = [params.q, params.key_cache, params.value_cache, params.frequencies, params.q_norm,
        params.start_pos, params.page_table, params.batch.offsets, params.batch.lengths,
        params.batch.slots, queries, sums, stats]
    p.launch("attention_vector", [Type, Depth], params, pointers, groups, threads)

def cpu_attention(p: Dispatches, params: AttentionParams) -> None:
    pointers = [params.q, params.k, params.v, params.gate, params.frequencies, params.q_norm,
        params.k_norm, params.start_pos, params.page_table, params.batch.offsets,
        params.batch.lengths, params.batch.slots, params.key_cache, params.value_cache, params.y]
    p.on_cpu("attention", params, pointers, [12, 13, 14])
