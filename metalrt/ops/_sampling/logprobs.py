"""Log-softmax of logits, read at given tokens and at the most likely ones."""

from metalrt._op import op
from metalrt._plan.checks import within
from metalrt._plan.declaration import Floats, SmallInts
from metalrt._plan.layout import ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Ints
from metalrt.ops._sampling import kernels
from metalrt.ops._sampling.settings import SCAN_THREADS, check_rows, with_rows
from metalrt.ops._topk.plan import add_topk, partial_topk

MAX_TOP = 20


@op("logprobs", results=("logprob", "top_logprobs", "top_tokens"))
def _logprobs(p: Planner, logits: Floats, tokens: SmallInts, *, top: int) -> None:
    lanes, rows, vocabulary = check_rows(logits)
    leading, flat = logits.shape[:-1], logits.ndim == 2
    p.match(tokens, *leading)
    listed = (*leading, within("top", top, 0, MAX_TOP))
    results = p.results((leading, "float32"), (listed, "float32"), (listed, "int32"))

    logits, tokens, logprob, top_logprobs, top_tokens = (
        with_rows(array, flat) for array in (p.dense_rows(logits), tokens, *results)
    )
    params = kernels.LogprobsParams(
        logits=logits,
        tokens=tokens,
        logprob=logprob,
        top_logprobs=top_logprobs if top else None,
        top_tokens=top_tokens if top else None,
        lanes=lanes,
        rows=rows,
        vocabulary=vocabulary,
        top=top,
        segments=ceil_div(vocabulary, kernels.SEGMENT),
    )
    if p.target.is_cpu:
        if top:
            add_topk(p, logits, top_logprobs, top_tokens)
        return kernels.cpu_logprobs(p, params)
    # The scan and top-k do not wait for each other, so a GPU runs them side by side.
    summaries = p.scratch((lanes, rows, params.segments, 4), "uint32")
    grid = (ceil_div(params.segments, SCAN_THREADS // 32), rows, lanes)
    kernels.logprobs_scan(p, params, grid, SCAN_THREADS, T=logits.dtype, summaries=summaries)
    values, indices = partial_topk(p, logits, top) if top else (None, None)
    params = params._replace(parts=values.shape[2] if values else 0)
    kernels.logprobs_finish(
        p, params, (rows, lanes), 32, summaries=summaries, values=values, indices=indices
    )


def logprobs(
    logits: A, tokens: Ints, top: int = 0, out: tuple[A, A, A] | None = None
) -> tuple[A, A, A]:
    """Returns the log-probabilities of `tokens`, and the `top` (up to 20) best of each row.

    `logits` is [L, vocabulary] or [L, R, vocabulary], and `tokens` int32 [L] or [L, R]. The results
    are `logprob`, float32 and shaped like `tokens`; and `top_logprobs` and `top_tokens`, float32
    and int32 [..., top], best first and with ties going to the lower token.

    A NaN logit counts as -inf. Such tokens are never listed: the lists are padded with (-inf, -1).
    A token out of range gives NaN. So does a row whose best logit is not finite, and it lists none.
    """
    logprob, top_logprobs, top_tokens = _logprobs.run((logits, tokens), (top,), out)
    return logprob, top_logprobs, top_tokens
