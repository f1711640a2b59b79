"""The gated delta rule: a linear-attention recurrence over a [K, V] state for each head."""

from typing import Annotated, Literal

from metalrt._batch import Batch
from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats, Takes
from metalrt._plan.layout import Layout
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._gdn import kernels, schedule
from metalrt.ops._shared.sequences import (
    WHOLE_ROWS,
    BatchArrays,
    as_batch,
    check_batch,
    check_state_out,
)

HeadMap = Literal["grouped", "tiled"]
RuleState = Annotated[Layout, Takes(("float32",), state=True)]

MAX_KEY_DIM = 256
MAX_HEADS = 65535
MAX_VALUE_DIM = 65536


def check_state(
    p: Planner, state: Layout, state_out: Layout | None, head_map: HeadMap
) -> kernels.DeltaRuleParams:
    """The parameters that follow from the recurrent state."""
    _, heads, keys, values = p.match(state, "slots", "Hv", "K", "V")
    for label, size, limit in (
        ("Hv", heads, MAX_HEADS),
        ("K", keys, MAX_KEY_DIM),
        ("V", values, MAX_VALUE_DIM),
    ):
        if not 1 <= size <= limit:
            refuse(state, f"have {label} in 1..{limit}", size)
    check_state_out(p, state, state_out)
    return kernels.DeltaRuleParams(
        value_heads=heads,
        key_dim=keys,
        value_dim=values,
        scale=keys**-0.5,
        tiled=head_map == "tiled",
        in_place=state_out is None,
        state=state,
        state_out=state_out or state,
    )


@op("gated_delta_rule", results=("o",), frameworks=True)
def _gated_delta_rule(
    p: Planner,
    q: Floats,
    k: Floats,
    v: Floats,
    g: Floats,
    beta: Floats,
    state: RuleState,
    state_out: RuleState | None,
    arrays: BatchArrays,
    *,
    scale: float | None,
    qk_l2norm: bool,
    head_map: HeadMap,
    method: schedule.Method,
    outputs: bool,
    max_tokens: int | None,
) -> None:
    key_heads = p.match(q, "B", "T", "Hk", "K")[2]
    p.match(k, "B", "T", "Hk", "K")
    p.match(v, "B", "T", "Hv", "V")
    p.match(g, "B", "T", "Hv")
    p.match(beta, "B", "T", "Hv")
    rule = check_state(p, state, state_out, head_map)
    if not key_heads or rule.value_heads % key_heads:
        refuse(v, f"have a multiple of q's {key_heads} heads", rule.value_heads)
    batch = check_batch(p, arrays, max_tokens, v, state)
    o = p.output((v.shape, v.dtype), outputs, [rule.state_out])
    q, k, v = map(p.dense_rows, (q, k, v))
    rule = rule._replace(q=q, k=k, v=v, g=g, beta=beta, o=o and p.dense_rows(o), outputs=outputs)
    rule = rule._replace(batch=batch, key_heads=key_heads, qk_l2norm=qk_l2norm)
    if scale is not None:
        rule = rule._replace(scale=scale)
    if p.target.is_cpu:
        kernels.cpu_gated_delta_rule(p, rule._replace(chunked_from=schedule.CHUNKED_FROM[method]))
    else:
        schedule.add_rule(p, rule, method)


def gated_delta_rule(
    q: A,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    head_map: HeadMap = "grouped",
    method: schedule.Method = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Array | None = None,
    out: A | None = None,
) -> A:
    """Runs the gated delta rule, and returns o like `v`. For each token and value head:

        S = exp(g) * S;  delta = beta * (v - S.T @ k);  S += outer(k, delta);  o = scale * S.T @ q

    Args:
        q, k: [B, T, Hk, K], with K at most 256.
        v: [B, T, Hv, V], with Hv a multiple of Hk.
        g, beta: [B, T, Hv]. g is the log of the decay, so it is <= 0.
        state: float32 [slots, Hv, K, V], or such a view of [V, K]. It is updated in place.
        scale: By default 1 / sqrt(K).
        qk_l2norm: First divides q and k by sqrt(sum of squares + 1e-6).
        head_map: Value head h reads key head h // (Hv / Hk) if "grouped", h % Hk if "tiled".
        method: "recurrent" (token by token), "chunked" (by matrix products) or "auto". With "auto",
            a sequence of up to 16 tokens gives the same bits as single steps.
        batch: How sequences share the call. By default there are B, and sequence i is in slot i.
        outputs: False only advances the state, and returns None.
        state_out: Receives the live slots' new state, and `state` stays as it was.
    """
    batch = WHOLE_ROWS if batch is None else as_batch("gated_delta_rule", batch)
    arrays = (q, k, v, g, beta, state, None if state_out is state else state_out)
    options = (scale, qk_l2norm, head_map, method, outputs, batch._bound)
    return _gated_delta_rule.run(arrays + batch._arrays, options, out)
