"""Applies penalties, a bias and a token mask to logits, ahead of `sample` or `accept`."""

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats, SmallFloats, SmallInts
from metalrt._plan.layout import ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Numbers
from metalrt.ops._sampling import kernels
from metalrt.ops._sampling.settings import Int32s, check_penalties, check_rows, with_rows


@op("adjust_logits", results=("adjusted",))
def _adjust_logits(
    p: Planner,
    logits: Floats,
    drafts: SmallInts | None,
    counts: Int32s | None,
    seen: Int32s | None,
    repetition_penalty: SmallFloats | None,
    presence_penalty: SmallFloats | None,
    frequency_penalty: SmallFloats | None,
    bias: Floats | None,
    allowed: Int32s | None,
) -> None:
    lanes, rows, vocabulary = check_rows(logits)
    words = ceil_div(vocabulary, 32)
    p.match(drafts, lanes, rows - 1)
    p.match(counts, lanes, vocabulary)
    p.match(seen, lanes, words)
    p.match(bias, lanes, vocabulary)
    p.match(allowed, *logits.shape[:-1], words)
    check_penalties(p, lanes, repetition_penalty, presence_penalty, frequency_penalty)
    if counts is None and (penalty := presence_penalty or frequency_penalty):
        refuse("counts", f"be given with {penalty.name}", None)
    if repetition_penalty and not (counts or seen):
        refuse("counts or seen", "be given with repetition_penalty", None)
    (adjusted,) = p.results((logits.shape, "float32"), over=("logits",))

    flat = logits.ndim == 2
    params = kernels.AdjustParams(
        logits=with_rows(logits, flat),
        adjusted=with_rows(adjusted, flat),
        drafts=drafts,
        counts=counts,
        bias=bias,
        seen=seen,
        allowed=allowed and with_rows(allowed, flat),
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        lanes=lanes,
        rows=rows,
        vocabulary=vocabulary,
    )
    if p.target.is_cpu:
        kernels.cpu_adjust_logits(p, params)
    else:
        grid = (ceil_div(vocabulary, kernels.SEGMENT), rows, lanes)
        kernels.adjust_logits(p, params, grid, kernels.ADJUST_THREADS)


def adjust_logits(
    logits: A,
    *,
    drafts: Array | None = None,
    counts: Array | None = None,
    seen: Array | None = None,
    repetition_penalty: Numbers | None = None,
    presence_penalty: Numbers | None = None,
    frequency_penalty: Numbers | None = None,
    bias: Array | None = None,
    allowed: Array | None = None,
    out: A | None = None,
) -> A:
    """Returns `logits`, [L, R, vocabulary] or [L, vocabulary], adjusted and in float32.

    Each penalty is a number or [L], and the steps apply in the order below. A logit that none of
    them touches keeps its bits. In a bit mask, bit t % 32 of int32 word t // 32 is token t's.

    Args:
        drafts: int32 [L, R - 1]. Row r counts the first r of them too. -1 ends them.
        counts: int32 [L, vocabulary]: how often each token has been generated.
        seen: A bit mask [L, words] of the prompt's tokens.
        repetition_penalty: Divides a positive logit and multiplies a negative one, where the token
            is seen or counted. 1 is none.
        presence_penalty: Is subtracted where the token is counted.
        frequency_penalty: Is subtracted once for each time that it is counted.
        bias: [L, vocabulary], which is added. It may hold -inf.
        allowed: A bit mask [L, R, words] or [L, words]. A clear bit makes the logit -inf.
        out: It may be `logits` itself.
    """
    penalties = (repetition_penalty, presence_penalty, frequency_penalty)
    return _adjust_logits.run((logits, drafts, counts, seen, *penalties, bias, allowed), (), out)
