"""Gated DeltaNet, token by token in float64. States are updated in place, in their own dtype."""

from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from metalrt._batch import Batch
from metalrt.ops._elementwise.reference import sigmoid
from metalrt.ops._gdn.layer import GDNWeights
from metalrt.ops._shared.reference import deliver, live_sequences, wide

_T = TypeVar("_T")


def _pick(name: str, value: str | None, choices: dict[str | None, _T]) -> _T:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices[value]


@np.errstate(all="ignore")
def compute_g_beta(
    alpha_logit: ArrayLike,
    beta_logit: ArrayLike,
    dt_bias: ArrayLike,
    ssm_a: ArrayLike,
    *,
    log_decay: bool = False,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """g = softplus(alpha_logit + dt_bias) * -ssm_a, negated if `log_decay`; beta = sigmoid."""
    g = np.logaddexp(0.0, wide(alpha_logit) + wide(dt_bias)) * wide(ssm_a)  # [..., Hv]
    g_out, beta_out = (None, None) if out is None else out
    return deliver(g if log_decay else -g, g_out), deliver(sigmoid(wide(beta_logit)), beta_out)


@np.errstate(all="ignore")
def gdn_gating(
    a: ArrayLike,
    b: ArrayLike,
    a_log: ArrayLike,
    dt_bias: ArrayLike,
    *,
    out: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """g = -exp(a_log) * softplus(a + dt_bias); beta = sigmoid(b)."""
    x = wide(a) + wide(dt_bias)
    g = -np.exp(wide(a_log) + np.where(x < -40, x, np.log(np.logaddexp(0.0, x))))
    g_out, beta_out = (None, None) if out is None else out
    return deliver(g, g_out), deliver(sigmoid(wide(b)), beta_out)


@np.errstate(all="ignore")
def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    state: np.ndarray | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: str | None = "silu",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """y[t] = activation(bias + sum over w of weight[:, w] * x[t - (W - 1) + w])."""
    x, weight = wide(x), wide(weight)  # [B, T, C], [C, W]
    silu = _pick("activation", activation, {"silu": True, None: False})
    target = state if state_out is None else state_out  # [slots, C, S]
    channels, width = weight.shape
    pool, history = (None, width - 1) if target is None else (len(target), target.shape[2])
    y = np.zeros(x.shape)
    for tokens, kept, slot, fresh, _ in live_sequences(batch, x.shape[0], x.shape[1], pool):
        past = np.zeros((history, channels)) if fresh or state is None else wide(state[slot]).T
        inputs = np.concatenate([past, x[tokens]])  # [S + length, C]
        total = np.zeros(x[tokens].shape) + (0.0 if bias is None else wide(bias))
        for tap in range(width):
            first = history - (width - 1) + tap
            total += weight[:, tap] * inputs[first : first + len(total)]
        y[tokens] = total * sigmoid(total) if silu else total
        if target is not None:
            target[slot] = inputs[kept : kept + history].T
    return deliver(y, out) if outputs else None


@np.errstate(all="ignore")
def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    state: np.ndarray,
    *,
    scale: float | None = None,
    qk_l2norm: bool = False,
    head_map: str = "grouped",
    method: str = "auto",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """S = exp(g) S;  delta = beta (v - S^T k);  S += k delta^T;  o = scale S^T q."""
    q, k, v, g, beta = wide(q), wide(k), wide(v), wide(g), wide(beta)
    _pick("method", method, dict.fromkeys(("auto", "recurrent", "chunked")))
    if qk_l2norm:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    heads, key_heads = np.arange(v.shape[2]), q.shape[2]
    maps: dict[str | None, np.ndarray] = {
        "grouped": heads // (len(heads) // key_heads),
        "tiled": heads % key_heads,
    }
    key_head = _pick("head_map", head_map, maps)
    target = state if state_out is None else state_out
    o = np.zeros(v.shape)  # [B, T, Hv, V]
    for (row, span), kept, slot, fresh, _ in live_sequences(batch, len(v), v.shape[1], len(state)):
        s = np.zeros(state.shape[1:]) if fresh else wide(state[slot])  # [Hv, K, V]
        target[slot] = s
        for t in range(span.start, span.stop):
            query, key = q[row, t, key_head, None], k[row, t, key_head, None]  # [Hv, 1, K]
            s *= np.exp(g[row, t])[:, None, None]
            delta = beta[row, t][:, None, None] * (v[row, t][:, None] - key @ s)  # [Hv, 1, V]
            s += key.swapaxes(1, 2) * delta
            o[row, t] = (query @ s)[:, 0]
            if t + 1 == span.start + kept:
                target[slot] = s
    return deliver(o, out) if outputs else None


@np.errstate(all="ignore")
def gdn_layer(
    qkv: ArrayLike,
    z: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    weights: GDNWeights,
    conv_state: np.ndarray,
    state: np.ndarray,
    *,
    head_map: str = "grouped",
    method: str = "auto",
    matrix_dtype: str | None = None,
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: np.ndarray | None = None,
    conv_state_out: np.ndarray | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray | None:
    """Conv with SiLU, gating, the rule with `qk_l2norm`, then an RMS norm gated by z."""
    z = wide(z)  # [B, T, Hv, V]
    rows, tokens, heads, value_dim = z.shape
    key_dim = state.shape[2]
    taps = wide(weights.conv)
    mixed = wide(causal_conv1d(qkv, taps, conv_state, batch=batch, state_out=conv_state_out))
    keys = (mixed.shape[2] - heads * value_dim) // 2
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=2)
    q, k = (x.reshape(rows, tokens, keys // key_dim, key_dim) for x in (q, k))
    g, beta = gdn_gating(a, b, wide(weights.a_log), wide(weights.dt_bias))
    inputs = q, k, v.reshape(z.shape), g, beta, state
    o = wide(
        gated_delta_rule(
            *inputs,
            qk_l2norm=True,
            head_map=head_map,
            method=method,
            batch=batch,
            state_out=state_out,
        )
    )
    normed = wide(weights.norm) * o / np.sqrt((o * o).mean(-1, keepdims=True) + weights.eps)
    gated = normed * sigmoid(z) * _pick("gate", weights.gate, {"silu": z, "sigmoid": 1})
    y = np.zeros(z.shape)
    for sequence in live_sequences(batch, rows, tokens, len(state)):
        y[sequence.tokens] = gated[sequence.tokens]
    return deliver(y, out) if outputs else None
