"""The indexer of DeepSeek's sparse attention: which keys each query should attend to."""

from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt.ops._indexer.plan import plan_scores, plan_selection
from metalrt.ops._topk.plan import MAX_K, MAX_LENGTH

_INT32_MAX = 2**31 - 1


class _Indexer(Op):
    arguments = (
        Argument("q"),
        Argument("keys"),
        Argument("weights"),
        Argument("start_pos", INT32, Role.SMALL, optional=True),
        Argument("page_table", INT32, Role.SMALL, optional=True),
    )
    options = ("ratio", "k", "offset")
    results = ("result",)
    cpu_kernel = "indexer"
    params = "IndexerParams"

    def __init__(self, name: str, *, selecting: bool) -> None:
        self.name = name
        self._selecting = selecting

    def check(self, call: Call) -> tuple[Result]:
        call.batch, call.queries, call.heads, call.dim = call.match("q", "B", "Q", "H", "D")
        if max(call.q.shape) > MAX_LENGTH:
            call.refuse("q", f"have axes of at most {MAX_LENGTH}", list(call.q.shape))
        if call.heads * call.dim > _INT32_MAX:
            call.refuse("q", f"have H * D of at most {_INT32_MAX}", list(call.q.shape))
        call.match("weights", "B", "Q", "H")
        if call.page_table is None:
            call.pool, call.page_size, _ = call.match("keys", "B", "N", "D")
            call.length = call.page_size
        else:
            call.pool, call.page_size, _ = call.match("keys", "pool", "page size", "D")
            call.length = call.match("page_table", "B", "pages")[1] * call.page_size
        if call.length > MAX_LENGTH:
            call.refuse("keys", f"number at most {MAX_LENGTH} for each sequence", call.length)
        call.per_item("start_pos", call.batch)
        call.bound("start_pos", 0, _INT32_MAX)
        call.integer("ratio", 1, _INT32_MAX)
        call.integer("offset", 0, _INT32_MAX - call.length)
        k = call.integer("k", 0, MAX_K)
        last, dtype = (k, "int32") if self._selecting else (call.length, "float32")
        return (Result((call.batch, call.queries, last), dtype),)

    def bind(self, planner: Planner, call: Call) -> None:
        call.q, call.keys = planner.dense_rows(call.q), planner.dense_rows(call.keys)
        for name in ("q", "weights"):  # the shader steps through queries and heads in 32 bits
            if max(getattr(call, name).strides[1:]) > _INT32_MAX:
                setattr(call, name, planner.staged(getattr(call, name)))
        if not self._selecting:
            call.result = planner.dense_rows(call.result)
        call.selecting = self._selecting
        call.first_query = call.group_queries = call.key_groups = 0

    def plan(self, planner: Planner, call: Call) -> None:
        (plan_selection if self._selecting else plan_scores)(planner, call)


_indexer_topk = Launcher(_Indexer("indexer_topk", selecting=True)).run
_indexer_scores = Launcher(_Indexer("indexer_scores", selecting=False)).run


def indexer_topk(
    q: Any,
    keys: Any,
    weights: Any,
    *,
    k: int = 512,
    start_pos: Any = None,
    ratio: int = 1,
    offset: int = 0,
    page_table: Any = None,
    out: Any = None,
) -> Any:
    """Returns the int32 indices, [B, Q, k], of each query's best keys, for k up to 2048.

    The keys are ranked by `indexer_scores`, in the order of `topk`. Each index has `offset` added,
    and a query with fewer than k keys to choose from is padded with -1. The time follows the
    visible keys, so with `start_pos` in a buffer one captured call serves a growing cache.
    """
    return _indexer_topk((q, keys, weights, start_pos, page_table), (ratio, k, offset), out)


def indexer_scores(
    q: Any,
    keys: Any,
    weights: Any,
    *,
    start_pos: Any = None,
    ratio: int = 1,
    page_table: Any = None,
    out: Any = None,
) -> Any:
    """Returns score[b, i, j] = sum over h of weights[b, i, h] * max(0, q[b, i, h] . keys[b, j]).

    `q` is [B, Q, H, D], `keys` [B, N, D], `weights` [B, Q, H] and the result float32 [B, Q, N].
    Query i sees the keys j < (start_pos + i + 1) // ratio; `start_pos` is a number or [B], and None
    shows all. With `page_table`, [B, pages], `keys` is [pool, page size, D], and a page outside the
    pool hides its keys. A hidden key scores -inf, as does one whose score is not finite or whose
    product with any head is NaN.
    """
    return _indexer_scores((q, keys, weights, start_pos, page_table), (ratio, 0, 0), out)
