"""DFlash 2's selector: turns a block of independent logits into one coherent draft."""

from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner, ceil_div
from metalrt.ops._speculation.round import (
    MAX_CANDIDATES,
    SAMPLING,
    Draft,
    check_count,
    check_logits,
    check_sampling,
    require_greedy,
)
from metalrt.ops._topk.plan import partial_topk

MAX_RANK = 4096  # MAX_RANK in shaders/speculation/params.h
_TILE = 4  # TILE in shaders/speculation/dflash2_select.metal
_WALK_THREADS = 256


class _Select(Op):
    name = "dflash2_select"
    arguments = (
        Argument("logits"),
        Argument("hidden"),
        Argument("predecessor"),
        Argument("successor"),
        Argument("anchors", INT32, Role.SMALL),
        *SAMPLING,
    )
    options = ("candidates",)
    # The result `candidates` takes the place of the option once `check` has read it.
    results = ("tokens", "candidates", "probabilities", "confidence")
    cpu_kernel = "dflash2_select"
    params = "SelectorParams"

    def check(self, call: Call) -> tuple[Result, ...]:
        lanes, rows, vocabulary = check_logits(call, "logits")
        *_, rank = call.match("hidden", "L", "R", "rank")
        check_count(call, "hidden", "columns (its rank)", rank, 0, MAX_RANK)
        call.match("predecessor", "vocabulary", "rank")
        call.match("successor", "vocabulary", "rank")
        call.per_item("anchors", lanes)
        call.bound("anchors", 0, vocabulary - 1)
        check_sampling(call, lanes, rows - 1)
        path = (lanes, rows - 1)
        lists = (*path, call.integer("candidates", 1, MAX_CANDIDATES))
        return (
            Result(path, "int32"),
            Result(lists, "int32"),
            Result(lists, "float32"),
            Result(path, "float32"),
        )

    def bind(self, planner: Planner, call: Call) -> None:
        call.lanes, call.drafts, call.width = call.candidates.shape
        call.logits = planner.dense_rows(call.logits.narrow(1, 1, call.drafts))
        call.hidden = call.hidden.narrow(1, 1, call.drafts)
        call.vocabulary = call.logits.shape[-1]
        call.rank = call.hidden.shape[-1] if call.vocabulary else 0
        call.parts = 0

    def plan(self, planner: Planner, call: Call) -> None:
        values, indices = partial_topk(planner, call.logits, call.width)
        lists = call.candidates.shape
        fields = call.fields(
            partial_values=values,
            partial_indices=indices,
            parts=values.shape[2],
            merged=planner.scratch(lists, "int32"),
            choices=planner.scratch((*lists, 2), "int32"),
            chances=planner.scratch((*lists, call.width), "float32"),
        )
        grid = (ceil_div(call.width, _TILE), call.drafts, call.lanes)
        dtypes = {"H": call.hidden.dtype, "P": call.predecessor.dtype, "S": call.successor.dtype}
        planner.dispatch("selector_edges", fields, grid, 32 * _TILE, **dtypes)
        planner.dispatch("selector_walk", fields, call.lanes, _WALK_THREADS)


_select = Launcher(_Select()).run


def dflash2_select(
    logits: Any,
    hidden: Any,
    predecessor: Any,
    successor: Any,
    anchors: Any,
    *,
    temperature: Any = None,
    uniforms: Any = None,
    candidates: int = 16,
    out: Any = None,
) -> Draft:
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
        _select(arguments, (candidates,), results)
        return out
    return Draft(*_select(arguments, (candidates,), out))
