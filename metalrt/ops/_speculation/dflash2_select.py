"""DFlash 2's selector: turns a block of independent logits into one coherent draft."""

from metalrt._op import op
from metalrt._plan.checks import per_item, within
from metalrt._plan.declaration import Floats, SmallFloats, SmallInts
from metalrt._plan.layout import ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array, Ints, Numbers
from metalrt.ops._sampling.settings import check_count, check_sampling, require_greedy
from metalrt.ops._speculation import kernels
from metalrt.ops._speculation.drafts import Draft, check_logits
from metalrt.ops._topk.plan import partial_topk

_WALK_THREADS = 256


@op(
    "dflash2_select",
    results=("tokens", "candidates", "probabilities", "confidence"),
    frameworks=True,
)
def _select(
    p: Planner,
    logits: Floats,
    hidden: Floats,
    predecessor: Floats,
    successor: Floats,
    anchors: SmallInts,
    temperature: SmallFloats | None,
    uniforms: SmallFloats | None,
    *,
    candidates: int,
) -> None:
    lanes, rows, vocabulary = check_logits(p, logits)
    *_, rank = p.match(hidden, "L", "R", "rank")
    check_count(hidden, "columns (its rank)", rank, 0, kernels.MAX_RANK)
    p.match(predecessor, "vocabulary", "rank")
    p.match(successor, "vocabulary", "rank")
    per_item(anchors, lanes)
    p.bound(anchors, 0, vocabulary - 1)
    drafts, width = rows - 1, within("candidates", candidates, 1, kernels.MAX_CANDIDATES)
    p.match(uniforms, "L", drafts)
    check_sampling(p, temperature, uniforms, lanes)
    path, lists = (lanes, drafts), (lanes, drafts, width)
    results = p.results((path, "int32"), (lists, "int32"), (lists, "float32"), (path, "float32"))

    logits = p.dense_rows(logits.narrow(1, 1, drafts))
    params = kernels.SelectorParams(
        logits=logits,
        hidden=hidden.narrow(1, 1, drafts),
        predecessor=predecessor,
        successor=successor,
        anchors=anchors,
        temperature=temperature,
        uniforms=uniforms,
        tokens=results[0],
        candidates=results[1],
        probabilities=results[2],
        confidence=results[3],
        lanes=lanes,
        drafts=drafts,
        width=width,
        vocabulary=vocabulary,
        rank=rank if vocabulary else 0,
    )
    if p.target.is_cpu:
        return kernels.cpu_dflash2_select(p, params)

    values, indices = partial_topk(p, logits, width)
    params = params._replace(parts=values.shape[2])
    merged, choices = p.scratch(lists, "int32"), p.scratch((*lists, 2), "int32")
    chances = p.scratch((*lists, width), "float32")
    kernels.selector_edges(
        p,
        params,
        (ceil_div(width, kernels.TILE), drafts, lanes),
        32 * kernels.TILE,
        H=hidden.dtype,
        P=predecessor.dtype,
        S=successor.dtype,
        partial_values=values,
        partial_indices=indices,
        merged=merged,
        choices=choices,
        chances=chances,
    )
    kernels.selector_walk(
        p, params, lanes, _WALK_THREADS, merged=merged, choices=choices, chances=chances
    )


def dflash2_select(
    logits: A,
    hidden: Array,
    predecessor: Array,
    successor: Array,
    anchors: Ints,
    *,
    temperature: Numbers | None = None,
    uniforms: Numbers | None = None,
    candidates: int = 16,
    out: Draft[A] | tuple[A, A, A, A] | None = None,
) -> Draft[A]:
    """Drafts P = R - 1 tokens in each of L lanes, left to right from the lane's anchor.

    `logits` is [L, R, vocabulary] and `hidden` [L, R, rank]; row 0 of both is unused. Each position
    chooses among its `candidates` best tokens, where token c after token b scores
    logits[c] + sum(predecessor[b] * hidden * successor[c]). Both codebooks are [vocabulary, rank].

    `temperature` is a number or [L]; None or 0 is greedy. Sampling needs `uniforms`, [L, P] in
    [0, 1). A lane ends, with tokens of -1, where its best score is not finite.
    """
    if uniforms is None and temperature is not None:
        require_greedy("dflash2_select", temperature)
    arguments = (logits, hidden, predecessor, successor, anchors, temperature, uniforms)
    if isinstance(out, Draft):
        results = (out.tokens, out.candidates, out.probabilities, out.confidence)
        _select.run(arguments, (candidates,), results)
        return out
    return Draft(*_select.run(arguments, (candidates,), out))
