"""The indexer of DeepSeek's sparse attention: which keys each query should attend to."""

from typing import NamedTuple

from metalrt._op import op
from metalrt._plan.checks import per_item, refuse, within
from metalrt._plan.declaration import Floats, SmallInts
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints
from metalrt.ops._indexer import kernels
from metalrt.ops._indexer.plan import add_scores, add_selection
from metalrt.ops._shared.sequences import INT32_MAX
from metalrt.ops._topk.plan import MAX_K, MAX_LENGTH


class _Inputs(NamedTuple):
    q: Floats
    keys: Floats
    weights: Floats
    start_pos: SmallInts | None
    page_table: SmallInts | None


def _plan(p: Planner, inputs: _Inputs, ratio: int, k: int, offset: int, selecting: bool) -> None:
    q, keys, weights, start_pos, page_table = inputs
    batch, queries, heads, dim = p.match(q, "B", "Q", "H", "D")
    if max(q.shape) > MAX_LENGTH:
        refuse(q, f"have axes of at most {MAX_LENGTH}", list(q.shape))
    if heads * dim > INT32_MAX:
        refuse(q, f"have H * D of at most {INT32_MAX}", list(q.shape))
    p.match(weights, "B", "Q", "H")
    if page_table is None:
        length = p.match(keys, "B", "N", "D")[1]
    else:
        length = p.match(keys, "pool", "page size", "D")[1] * p.match(page_table, "B", "pages")[1]
    if length > MAX_LENGTH:
        refuse(keys, f"number at most {MAX_LENGTH} for each sequence", length)
    per_item(start_pos, batch)
    p.bound(start_pos, 0, INT32_MAX)
    within("ratio", ratio, 1, INT32_MAX)
    within("offset", offset, 0, INT32_MAX - length)
    within("k", k, 0, MAX_K)
    last, dtype = (k, "int32") if selecting else (length, "float32")
    (result,) = p.results(((batch, queries, last), dtype))

    q, keys = p.dense_rows(q), p.dense_rows(keys)
    # The shader steps through queries and heads in 32 bits.
    q, weights = (p.staged(x) if max(x.strides[1:]) > INT32_MAX else x for x in (q, weights))
    params = kernels.IndexerParams(
        q=q,
        keys=keys,
        weights=weights,
        start_pos=start_pos,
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
def _indexer_topk(p: Planner, inputs: _Inputs, *, ratio: int, k: int, offset: int) -> None:
    _plan(p, inputs, ratio, k, offset, selecting=True)


@op("indexer_scores", results=("result",), frameworks=True)
def _indexer_scores(p: Planner, inputs: _Inputs, *, ratio: int) -> None:
    _plan(p, inputs, ratio, k=0, offset=0, selecting=False)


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
    out: A | None = None,
) -> A:
    """Returns the int32 indices, [B, Q, k], of each query's best keys, for k up to 2048.

    The keys are ranked by `indexer_scores`, in the order of `topk`. Each index has `offset` added,
    and a query with fewer than k keys to choose from is padded with -1. The time follows the
    visible keys, so with `start_pos` in a buffer one captured call serves a growing cache.
    """
    return _indexer_topk.run((q, keys, weights, start_pos, page_table), (ratio, k, offset), out)


def indexer_scores(
    q: A,
    keys: Array,
    weights: Array,
    *,
    start_pos: Ints | None = None,
    ratio: int = 1,
    page_table: Ints | None = None,
    out: A | None = None,
) -> A:
    """Returns score[b, i, j] = sum over h of weights[b, i, h] * max(0, q[b, i, h] . keys[b, j]).

    `q` is [B, Q, H, D], `keys` [B, N, D], `weights` [B, Q, H] and the result float32 [B, Q, N].
    Query i sees the keys j < (start_pos + i + 1) // ratio; `start_pos` is a number or [B], and None
    shows all. With `page_table`, [B, pages], `keys` is [pool, page size, D], and a page outside the
    pool hides its keys. A hidden key scores -inf, as does one whose score is not finite or whose
    product with any head is NaN.
    """
    return _indexer_scores.run((q, keys, weights, start_pos, page_table), (ratio,), out)
