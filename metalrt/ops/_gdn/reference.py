"""Gated DeltaNet, token by token in float64. States are updated in place, in their own dtype."""

from typing import Any

import numpy as np

from metalrt._batch import Batch
from metalrt.ops._gdn.layer import GDNWeights
from metalrt.ops._shared.reference import live_sequences
from metalrt.ops._topk.reference import deliver


def _wide(array: Any) -> np.ndarray:
    return np.array(array).astype(np.float64)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0.0, -x))


def _pick(name: str, value: Any, choices: dict[Any, Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return choices[value]


@np.errstate(all="ignore")
def compute_g_beta(
    alpha_logit: Any,
    beta_logit: Any,
    dt_bias: Any,
    ssm_a: Any,
    *,
    log_decay: bool = False,
    out: Any = None,
) -> tuple[Any, Any]:
    """g = softplus(alpha_logit + dt_bias) * -ssm_a, negated if `log_decay`; beta = sigmoid."""
    g = np.logaddexp(0.0, _wide(alpha_logit) + _wide(dt_bias)) * _wide(ssm_a)  # [..., Hv]
    g_out, beta_out = (None, None) if out is None else out
    return deliver(g if log_decay else -g, g_out), deliver(_sigmoid(_wide(beta_logit)), beta_out)


@np.errstate(all="ignore")
def gdn_gating(a: Any, b: Any, a_log: Any, dt_bias: Any, *, out: Any = None) -> tuple[Any, Any]:
    """g = -exp(a_log) * softplus(a + dt_bias); beta = sigmoid(b)."""
    return compute_g_beta(a, b, dt_bias, -np.exp(_wide(a_log)), log_decay=True, out=out)


@np.errstate(all="ignore")
def causal_conv1d(
    x: Any,
    weight: Any,
    state: Any = None,
    *,
    bias: Any = None,
    activation: str | None = "silu",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Any = None,
    out: Any = None,
) -> Any:
    """y[t] = activation(bias + sum over w of weight[:, w] * x[t - (W - 1) + w])."""
    x, weight = _wide(x), _wide(weight)  # [B, T, C], [C, W]
    silu = _pick("activation", activation, {"silu": True, None: False})
    target = state if state_out is None else state_out  # [slots, C, S]
    channels, width = weight.shape
    pool, history = (None, width - 1) if target is None else (len(target), target.shape[2])
    y = np.zeros(x.shape)
    for tokens, kept, slot, fresh in live_sequences(batch, x.shape[0], x.shape[1], pool):
        past = np.zeros((history, channels)) if fresh or state is None else _wide(state[slot]).T
        inputs = np.concatenate([past, x[tokens]])  # [S + length, C]
        total = np.zeros(x[tokens].shape) + (0.0 if bias is None else _wide(bias))
        for tap in range(width):
            first = history - (width - 1) + tap
            total += weight[:, tap] * inputs[first : first + len(total)]
        y[tokens] = total * _sigmoid(total) if silu else total
        if target is not None:
            target[slot] = inputs[kept : kept + history].T
    return deliver(y, out) if outputs else None


@np.errstate(all="ignore")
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
    """S = exp(g) S;  delta = beta (v - S^T k);  S += k delta^T;  o = scale S^T q."""
    q, k, v, g, beta = map(_wide, (q, k, v, g, beta))
    _pick("method", method, dict.fromkeys(("auto", "recurrent", "chunked")))
    if qk_l2norm:
        q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    heads, key_heads = np.arange(v.shape[2]), q.shape[2]
    maps = {"grouped": heads // (len(heads) // key_heads), "tiled": heads % key_heads}
    key_head = _pick("head_map", head_map, maps)
    target = state if state_out is None else state_out
    o = np.zeros(v.shape)  # [B, T, Hv, V]
    for (row, span), kept, slot, fresh in live_sequences(batch, len(v), v.shape[1], len(state)):
        s = np.zeros(state.shape[1:]) if fresh else _wide(state[slot])  # [Hv, K, V]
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
    qkv: Any,
    z: Any,
    a: Any,
    b: Any,
    weights: GDNWeights,
    conv_state: Any,
    state: Any,
    *,
    head_map: str = "grouped",
    batch: Batch | None = None,
    outputs: bool = True,
    state_out: Any = None,
    conv_state_out: Any = None,
    out: Any = None,
) -> Any:
    """Conv with SiLU, gating, the rule with `qk_l2norm`, then an RMS norm gated by SiLU(z)."""
    z = _wide(z)  # [B, T, Hv, V]
    rows, tokens, heads, value_dim = z.shape
    key_dim = state.shape[2]
    mixed = causal_conv1d(qkv, weights.conv, conv_state, batch=batch, state_out=conv_state_out)
    keys = (mixed.shape[2] - heads * value_dim) // 2
    q, k, v = np.split(mixed, [keys, 2 * keys], axis=2)
    q, k = (x.reshape(rows, tokens, keys // key_dim, key_dim) for x in (q, k))
    g, beta = gdn_gating(a, b, weights.a_log, weights.dt_bias)
    options: dict[str, Any] = {"head_map": head_map, "batch": batch, "state_out": state_out}
    o = gated_delta_rule(q, k, v.reshape(z.shape), g, beta, state, qk_l2norm=True, **options)
    normed = _wide(weights.norm) * o / np.sqrt((o * o).mean(-1, keepdims=True) + weights.eps)
    gated = normed * z * _sigmoid(z)
    y = np.zeros(z.shape)
    for sequence in live_sequences(batch, rows, tokens, len(state)):
        y[sequence.tokens] = gated[sequence.tokens]
    return deliver(y, out) if outputs else None
