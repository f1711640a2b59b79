"""The gated delta rule: a linear-attention recurrence over a [K, V] state for each head."""

from typing import Any

from metalrt._batch import Batch
from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import FLOAT32, Argument, Op, Result, Role
from metalrt._plan.planner import Planner
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.chunked import chunked_from, plan_chunked
from metalrt.ops._gdn.steps_plan import plan_steps
from metalrt.ops._shared.sequences import (
    BATCH_ARGUMENTS,
    NEVER,
    WHOLE_ROWS,
    bind_batch,
    bind_state,
    check_batch,
    check_state_out,
    is_uniform,
    refuse_type,
    written_state,
)

MAX_KEY_DIM = 256
MAX_HEADS = 65535
MAX_VALUE_DIM = 65536
# Up to this length a sequence is stepped through, and so has the same bits as single steps.
WINDOW = 16
STATE_ARGUMENTS = (
    Argument("state", FLOAT32, Role.STATE),
    Argument("state_out", FLOAT32, Role.STATE, optional=True),
)
# In the order of `enum DeltaMethod`, each with its `chunked_from`.
_METHODS = {"auto": WINDOW + 1, "recurrent": NEVER, "chunked": 1}


def check_state(call: Call) -> None:
    """Checks the recurrent state and the head map, and sets the sizes that the state shows."""
    _, call.value_heads, call.key_dim, call.value_dim = call.match("state", "slots", "Hv", "K", "V")
    for label, size, limit in (
        ("Hv", call.value_heads, MAX_HEADS),
        ("K", call.key_dim, MAX_KEY_DIM),
        ("V", call.value_dim, MAX_VALUE_DIM),
    ):
        if not 1 <= size <= limit:
            call.refuse("state", f"have {label} in 1..{limit}", size)
    check_state_out(call, "state")
    call.tiled = call.choice("head_map", ("grouped", "tiled"))


def stage_rows(planner: Planner, call: Call, *names: str) -> None:
    for name in names:
        if (tensor := getattr(call, name)) is not None:
            setattr(call, name, planner.dense_rows(tensor))


class _DeltaRule(Op):
    name = "gated_delta_rule"
    arguments = (
        *(Argument(name) for name in ("q", "k", "v", "g", "beta")),
        *STATE_ARGUMENTS,
        *BATCH_ARGUMENTS,
    )
    options = ("scale", "qk_l2norm", "head_map", "method", "outputs", "max_tokens")
    results = ("o",)
    cpu_kernel = "gated_delta_rule"
    params = "DeltaRuleParams"

    def check(self, call: Call) -> tuple[Result | None]:
        call.key_heads = call.match("q", "B", "T", "Hk", "K")[2]
        call.match("k", "B", "T", "Hk", "K")
        call.match("v", "B", "T", "Hv", "V")
        call.match("g", "B", "T", "Hv")
        call.match("beta", "B", "T", "Hv")
        check_state(call)
        if not call.key_heads or call.value_heads % call.key_heads:
            call.refuse("v", f"have a multiple of q's {call.key_heads} heads", call.value_heads)
        check_batch(call, "v", call.state)
        call.scale = call.key_dim**-0.5 if call.scale is None else call.number("scale")
        call.flag("qk_l2norm")
        method = call.choice("method", tuple(_METHODS))
        call.method, call.chunked_from = method, _METHODS[call.method]
        return (Result(call.v.shape, call.v.dtype) if call.flag("outputs") else None,)

    def written(self, call: Call) -> tuple[Tensor]:
        return (written_state(call, "state"),)

    def bind(self, planner: Planner, call: Call) -> None:
        stage_rows(planner, call, "q", "k", "v", "o")
        bind_batch(call)
        call.in_place = bind_state(call, "state")

    def plan(self, planner: Planner, call: Call) -> None:
        alike = call.q.dtype == call.k.dtype == call.v.dtype
        fields = call.fields(operands=call.v.dtype if alike else "float32")
        if call.chunked_from == _METHODS["auto"]:
            fields["chunked_from"] = max(call.chunked_from, chunked_from(planner.target, fields))
        any_long = call.batch["max_tokens"] >= fields["chunked_from"]
        if any_long:
            plan_chunked(planner, fields)
        if not (any_long and is_uniform(fields)):
            plan_steps(planner, fields)


_run = Launcher(_DeltaRule()).run


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    head_map: str = "grouped",
    method: str = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Any = None,
    out: Any = None,
) -> Any:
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
        batch: How sequences share the call. By default row i of B is a sequence, in slot i.
        outputs: False only advances the state, and returns None.
        state_out: Receives the live slots' new state, and `state` stays as it was.
    """
    if batch is None:
        batch = WHOLE_ROWS
    elif not isinstance(batch, Batch):
        refuse_type("gated_delta_rule", "batch", "a metalrt.Batch", batch)
    if state_out is state:
        state_out = None
    arguments = (q, k, v, g, beta, state, state_out, *batch._arrays)
    return _run(arguments, (scale, qk_l2norm, head_map, method, outputs, batch._bound), out)
