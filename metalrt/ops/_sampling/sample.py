"""Chooses one token from each row of logits."""

from metalrt._op import op
from metalrt._plan.checks import per_item
from metalrt._plan.declaration import Floats, SmallFloats
from metalrt._plan.layout import ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints, Numbers
from metalrt.ops._sampling import kernels
from metalrt.ops._sampling.settings import (
    MAX_LANES,
    MAX_VOCABULARY,
    SCAN_THREADS,
    Shaping,
    check_count,
    check_sampling,
    require_greedy,
    scratch_for,
)


@op("sample", results=("tokens",))
def _sample(
    p: Planner,
    logits: Floats,
    temperature: SmallFloats | None,
    uniforms: SmallFloats | None,
    shaping: Shaping,
) -> None:
    lanes, vocabulary = p.match(logits, "L", "vocabulary")
    check_count(logits, "lanes", lanes, 0, MAX_LANES)
    check_count(logits, "tokens in its vocabulary", vocabulary, 0, MAX_VOCABULARY)
    per_item(uniforms, lanes)
    check_sampling(p, temperature, uniforms, lanes)
    shaping.check(p, logits)
    (tokens,) = p.results(((lanes,), "int32"))

    params = shaping.params(p.dense_rows(logits), temperature, uniforms, tokens)
    if p.target.is_cpu:
        kernels.cpu_sample(p, params)
        return
    summaries, copies, kept = scratch_for(p, params, lanes)
    grid = (ceil_div(params.segments, SCAN_THREADS // 32), lanes)
    kernels.sample_scan(
        p, params, grid, SCAN_THREADS, T=logits.dtype, summaries=summaries, copies=copies
    )
    kernels.sample_draw(
        p, params, lanes, kernels.DRAW_THREADS, summaries=summaries, copies=copies, kept=kept
    )


def sample(
    logits: A,
    *,
    temperature: Numbers | None = None,
    uniforms: Numbers | None = None,
    top_k: Ints | None = None,
    top_p: Numbers | None = None,
    min_p: Numbers | None = None,
    counts: Array | None = None,
    presence_penalty: Numbers | None = None,
    repetition_penalty: Numbers | None = None,
    out: A | None = None,
) -> A:
    """Chooses a token from each row of `logits`, [L, vocabulary], and returns int32 [L].

    Each setting is a number or [L], and they apply in the order below. Ties go to the lower token,
    and the best one always survives. A row whose best logit is not finite gives -1.

    Args:
        counts: int32 [L, vocabulary]. The penalties apply to the tokens whose count is above 0.
        repetition_penalty: Divides a positive logit and multiplies a negative one. 1 is none.
        presence_penalty: Is then subtracted. 0 is none.
        temperature: None or 0 is greedy. Anything else needs `uniforms`.
        top_k: Keeps this many of the most likely tokens. 0 keeps all.
        top_p: Keeps the fewest of those whose mass reaches this share of theirs. 1 keeps all.
        min_p: Keeps those that are at least this share as likely as the best. 0 keeps all.
        uniforms: [L] in [0, 1). The token is the first whose running probability exceeds it.
    """
    if uniforms is None and temperature is not None:
        require_greedy("sample", temperature)
    shaping = (top_k, top_p, min_p, counts, presence_penalty, repetition_penalty)
    return _sample.run((logits, temperature, uniforms, *shaping), (), out)
