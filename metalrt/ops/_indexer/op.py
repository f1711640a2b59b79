"""The indexer of DeepSeek's sparse attention: which keys each query should attend to."""

from typing import NamedTuple

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import per_item, refuse, within
from metalrt._plan.declaration import Floats, SmallInts
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._indexer import kernels
from metalrt.ops._indexer.plan import add_scores, add_selection
from metalrt.ops._shared.kernels import BatchParams
from metalrt.ops._shared.sequences import INT32_MAX, BatchArrays, as_batch, check_batch
from metalrt.ops._topk.plan import MAX_K, MAX_LENGTH


class _Inputs(NamedTuple):
    q: Floats
    keys: Floats
    weights: Floats
    start_pos: SmallInts | None
    page_table: SmallInts | None
    offsets: SmallInts | None
    lengths: SmallInts | None
    slots: SmallInts | None


def _list_rows(
    p: Planner, q: Layout, start_pos: Layout | None, batch: BatchParams
) -> tuple[Layout, Layout]:
    """Each query's start and slot, as shaders/indexer/rows.h explains."""
    starts, sources = (p.scratch(q.shape[:2], "int32") for _ in range(2))
    params = kernels.IndexerRowsParams(start_pos if batch.pool else None, batch)
    if p.target.is_cpu:
        kernels.cpu_indexer_rows(p, params, starts=starts, sources=sources)
    else:
        kernels.indexer_rows(p, params, batch.sequences, 32, starts=starts, sources=sources)
    return starts, sources


def _plan(
    p: Planner,
    inputs: _Inputs,
    ratio: int,
    k: int,
    offset: int,
    max_tokens: int | None,
    selecting: bool,
) -> None:
    """`max_tokens` is None for a call without a batch."""
    q, keys, weights, start_pos, page_table, offsets, lengths, slots = inputs
    axis = "B" if max_tokens is None else "slots"
    batch, queries, heads, dim = p.match(q, "B", "Q", "H", "D")
    if max(q.shape) > MAX_LENGTH:
        refuse(q, f"have axes of at most {MAX_LENGTH}", list(q.shape))
    if heads * dim > INT32_MAX:
        refuse(q, f"have H * D of at most {INT32_MAX}", list(q.shape))
    p.match(weights, "B", "Q", "H")
    if page_table is None:
        length = p.match(keys, axis, "N", "D")[1]
    else:
        length = p.match(keys, "pool", "page size", "D")[1] * p.match(page_table, axis, "pages")[1]
    if length > MAX_LENGTH:
        refuse(keys, f"number at most {MAX_LENGTH} for each sequence", length)
    arrays = BatchArrays(offsets, lengths, slots, None, None)
    shared = (
        None if max_tokens is None else check_batch(p, arrays, max_tokens, q, page_table or keys)
    )
    per_item(start_pos, batch if offsets is None else offsets.size - 1)
    p.bound(start_pos, 0, INT32_MAX)
    within("ratio", ratio, 1, INT32_MAX)
    within("offset", offset, 0, INT32_MAX - length)
    within("k", k, 0, MAX_K)
    last, dtype = (k, "int32") if selecting else (length, "float32")
    (result,) = p.results(((batch, queries, last), dtype))

    sources = None
    if shared is not None:
        ratio = 1 if start_pos is None else ratio
        start_pos, sources = _list_rows(p, q, start_pos, shared)
    q, keys = p.dense_rows(q), p.dense_rows(keys)
    # The shader steps through queries and heads in 32 bits.
    q, weights = (p.staged(x) if max(x.strides[1:]) > INT32_MAX else x for x in (q, weights))
    params = kernels.IndexerParams(
        q=q,
        keys=keys,
        weights=weights,
        start_pos=start_pos,
        sources=sources,
        page_table=page_table,
        result=result if selecting else p.dense_rows(result),
        batch=batch,
        queries=queries,
        heads=heads,
        dim=dim,
        length=length,
        pool=keys.shape[0],
        page_size=keys.shape[1],
        ratio=ratio,
        selecting=selecting,
        k=k,
        offset=offset,
    )
    if p.target.is_cpu:
        kernels.cpu_indexer(p, params)
    else:
        (add_selection if selecting else add_scores)(p, params)


@op("indexer_topk", results=("result",), frameworks=True)
def _indexer_topk(
    p: Planner, inputs: _Inputs, *, ratio: int, k: int, offset: int, max_tokens: int | None
) -> None:
    _plan(p, inputs, ratio, k, offset, max_tokens, selecting=True)


@op("indexer_scores", results=("result",), frameworks=True)
def _indexer_scores(p: Planner, inputs: _Inputs, *, ratio: int, max_tokens: int | None) -> None:
    _plan(p, inputs, ratio, 0, 0, max_tokens, selecting=False)


def _unpacked(op: str, batch: Batch | None) -> tuple[tuple[object, ...], int | None]:
    """A batch's arrays, and `max_tokens`."""
    if batch is None:
        return (None, None, None), None
    bound = as_batch(op, batch)._bound
    return batch._arrays[:3], INT32_MAX if bound is None else bound


def indexer_topk(
    q: A,
    keys: Array,
    weights: Array,
    *,
    k: int = 512,
    start_pos: Ints | None = None,
    ratio: int = 1,
    offset: int = 0,
    page_table: Ints | None = None,
    batch: Batch | None = None,
    out: A | None = None,
) -> A:
    """Returns the int32 indices, [B, Q, k], of each query's best keys, for k up to 2048.

    The keys are ranked by `indexer_scores`, in the order of `topk`. Each index has `offset` added,
    and a query with fewer than k keys to choose from is padded with -1. The time follows the
    visible keys, so with `start_pos` in a buffer one captured call serves a growing cache.
    """
    arrays, bound = _unpacked("indexer_topk", batch)
    others = keys, weights, start_pos, page_table, *arrays
    return _indexer_topk.run((q, *others), (ratio, k, offset, bound), out)


def indexer_scores(
    q: A,
    keys: Array,
    weights: Array,
    *,
    start_pos: Ints | None = None,
    ratio: int = 1,
    page_table: Ints | None = None,
    batch: Batch | None = None,
    out: A | None = None,
) -> A:
    """Returns score[b, i, j] = sum over h of weights[b, i, h] * max(0, q[b, i, h] . keys[b, j]).

    `q` is [B, Q, H, D], `keys` [B, N, D], `weights` [B, Q, H] and the result float32 [B, Q, N].
    Query i sees the keys j < (start_pos + i + 1) // ratio; `start_pos` is a number or [B], and None
    shows all. With `page_table`, [B, pages], `keys` is [pool, page size, D], and a page outside the
    pool hides its keys. A hidden key scores -inf, as does one whose score is not finite or whose
    product with any head is NaN.

    With `batch`, queries are the tokens of its sequences, as in `attention`: each sequence has a
    `start_pos`, its slot picks a row of `page_table` or else of `keys`, and padding sees no key.
    """
    arrays, bound = _unpacked("indexer_scores", batch)
    others = keys, weights, start_pos, page_table, *arrays
    return _indexer_scores.run((q, *others), (ratio, bound), out)
