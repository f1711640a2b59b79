"""The gates of Gated DeltaNet: the log of the decay, and the write strength."""

from collections.abc import Mapping
from typing import Any

from metalrt._core.launcher import Launcher
from metalrt._plan.call import Call
from metalrt._plan.op import Argument, Op, Result
from metalrt._plan.planner import Planner, ceil_div

_THREADS = 128


def plan_gating(planner: Planner, fields: Mapping[str, Any]) -> None:
    """`fields` holds the arrays and options of GatingParams."""
    rows, heads = fields["a"].shape
    fields = {**fields, "rows": rows, "heads": heads}
    planner.dispatch("gdn_gating", fields, ceil_div(rows * heads, _THREADS), _THREADS)


class _Gating(Op):
    """g = scale[head] * softplus(a + dt_bias), where the options say how `decay` gives scale."""

    options = ("log_decay",)
    results = ("g", "beta")
    cpu_kernel = "gdn_gating"
    params = "GatingParams"

    def __init__(self, name: str, names: tuple[str, ...], *, decay_is_log: bool) -> None:
        self.name = name
        self.arguments = tuple(Argument(name) for name in names)
        self._decay_is_log = decay_is_log

    def check(self, call: Call) -> tuple[Result, Result]:
        a, b, decay, dt_bias = (argument.name for argument in self.arguments)
        shape = getattr(call, a).shape
        if not shape:
            call.refuse(a, "have shape [..., Hv]", [])
        call.match(b, *shape)
        call.match(decay, shape[-1])
        call.match(dt_bias, shape[-1])
        call.flag("log_decay")
        return Result(shape, "float32"), Result(shape, "float32")

    def bind(self, planner: Planner, call: Call) -> None:
        a, b, decay, _ = (argument.name for argument in self.arguments)
        for name in (a, b, "g", "beta"):
            setattr(call, name, planner.matrix(getattr(call, name)))
        call.a, call.b, call.decay = getattr(call, a), getattr(call, b), getattr(call, decay)
        call.rows, call.heads = call.a.shape
        call.decay_is_log = self._decay_is_log

    def plan(self, planner: Planner, call: Call) -> None:
        plan_gating(planner, call.fields())


_gdn_gating = Launcher(_Gating("gdn_gating", ("a", "b", "a_log", "dt_bias"), decay_is_log=True)).run
_compute_g_beta = Launcher(
    _Gating("compute_g_beta", ("alpha_logit", "beta_logit", "ssm_a", "dt_bias"), decay_is_log=False)
).run


def gdn_gating(a: Any, b: Any, a_log: Any, dt_bias: Any, *, out: Any = None) -> tuple[Any, Any]:
    """Returns (g, beta) in float32: g = -exp(a_log) * softplus(a + dt_bias), beta = sigmoid(b).

    `a` and `b` are [..., Hv]; `a_log` and `dt_bias` are [Hv]. g is the log of the decay, which is
    what `gated_delta_rule` takes.
    """
    return _gdn_gating((a, b, a_log, dt_bias), (True,), out)


def compute_g_beta(
    alpha_logit: Any,
    beta_logit: Any,
    dt_bias: Any,
    ssm_a: Any,
    *,
    log_decay: bool = False,
    out: Any = None,
) -> tuple[Any, Any]:
    """The gates in mlx-native's form, for GGUF weights, where ssm_a = -exp(a_log).

    Returns (g, beta) in float32, with g = softplus(alpha_logit + dt_bias) * -ssm_a. That is >= 0,
    the opposite sign to the one that `gated_delta_rule` takes: fed in as it is, it makes the state
    grow. Pass `log_decay=True` for the negated form.
    """
    return _compute_g_beta((alpha_logit, beta_logit, ssm_a, dt_bias), (log_decay,), out)
