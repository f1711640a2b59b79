"""The gates of Gated DeltaNet: the log of the decay, and the write strength."""

from metalrt._op import op
from metalrt._plan.checks import refuse
from metalrt._plan.declaration import Floats
from metalrt._plan.layout import Layout, ceil_div
from metalrt._plan.planner import Planner
from metalrt._types import A, Array
from metalrt.ops._gdn import kernels

_THREADS = 128


def add_gating(
    p: Planner,
    inputs: tuple[Layout, Layout, Layout, Layout],
    gates: tuple[Layout, ...],
    decay_is_log: bool = True,
    log_decay: bool = True,
) -> None:
    """From a, b, the decay's weight and dt_bias, to g and beta."""
    a, b, g, beta = map(p.matrix, (*inputs[:2], *gates))
    rows, heads = a.shape
    params = kernels.GatingParams(a, b, *inputs[2:], g, beta, rows, heads, decay_is_log, log_decay)
    if p.target.is_cpu:
        kernels.cpu_gdn_gating(p, params)
    else:
        kernels.gdn_gating(p, params, ceil_div(rows * heads, _THREADS), _THREADS)


def _gates(p: Planner, a: Layout, b: Layout, decay: Layout, dt_bias: Layout) -> tuple[Layout, ...]:
    if not a.shape:
        refuse(a, "have shape [..., Hv]", [])
    p.match(b, *a.shape)
    p.match(decay, a.shape[-1])
    p.match(dt_bias, a.shape[-1])
    return p.results((a.shape, "float32"), (a.shape, "float32"))


@op("gdn_gating", results=("g", "beta"), frameworks=True)
def _gdn_gating(p: Planner, a: Floats, b: Floats, a_log: Floats, dt_bias: Floats) -> None:
    inputs = a, b, a_log, dt_bias
    add_gating(p, inputs, _gates(p, *inputs))


@op("compute_g_beta", results=("g", "beta"), frameworks=True)
def _compute_g_beta(
    p: Planner,
    alpha_logit: Floats,
    beta_logit: Floats,
    ssm_a: Floats,
    dt_bias: Floats,
    *,
    log_decay: bool,
) -> None:
    inputs = alpha_logit, beta_logit, ssm_a, dt_bias
    add_gating(p, inputs, _gates(p, *inputs), decay_is_log=False, log_decay=log_decay)


def gdn_gating(
    a: A, b: Array, a_log: Array, dt_bias: Array, *, out: tuple[A, A] | None = None
) -> tuple[A, A]:
    """Returns (g, beta) in float32: g = -exp(a_log) * softplus(a + dt_bias), beta = sigmoid(b).

    `a` and `b` are [..., Hv]; `a_log` and `dt_bias` are [Hv]. g is the log of the decay, which is
    what `gated_delta_rule` takes.
    """
    return _gdn_gating.run((a, b, a_log, dt_bias), (), out)


def compute_g_beta(
    alpha_logit: A,
    beta_logit: Array,
    dt_bias: Array,
    ssm_a: Array,
    *,
    log_decay: bool = False,
    out: tuple[A, A] | None = None,
) -> tuple[A, A]:
    """The gates in mlx-native's form, for GGUF weights, where ssm_a = -exp(a_log).

    Returns (g, beta) in float32, with g = softplus(alpha_logit + dt_bias) * -ssm_a. That is >= 0,
    the opposite sign to the one that `gated_delta_rule` takes: fed in as it is, it makes the state
    grow. Pass `log_decay=True` for the negated form.
    """
    return _compute_g_beta.run((alpha_logit, beta_logit, ssm_a, dt_bias), (log_decay,), out)
