"""Plans the Gated DeltaNet layer on a GPU.

Short sequences take one fused kernel. Long ones take the convolution, the gates and the chunked
rule in turn. A last dispatch applies the norm to both, and advances the conv state.
"""

import math
from collections.abc import Mapping
from typing import Any

from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.chunked import chunked_from, plan_chunked
from metalrt.ops._gdn.conv_plan import cut_into_runs, plan_conv
from metalrt.ops._gdn.decode_plan import try_finish_decode
from metalrt.ops._gdn.gating import plan_gating
from metalrt.ops._gdn.steps_plan import plan_steps
from metalrt.ops._gdn.tuned import ANY_FLOAT, holds_vectors, state_form, tuned_conv_type
from metalrt.ops._shared.sequences import is_uniform

_THREADS = 128
_NORM_RUN = 8
_NORM_SPAN = 128


def _conv_fields(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {
        **layer,
        "x": layer["qkv"],
        "y": None,
        "weight": layer["conv"],
        "bias": None,
        "silu": True,
        "state": layer["conv_state"],
        "state_out": layer["conv_state_out"],
        "in_place": layer["conv_in_place"],
    }


def _split_heads(mixed: Tensor, rule: Mapping[str, Any]) -> dict[str, Tensor]:
    parts, start = {}, 0
    for name, side in (("q", "key"), ("k", "key"), ("v", "value")):
        heads, size = rule[f"{side}_heads"], rule[f"{side}_dim"]
        parts[name] = mixed.narrow(2, start, heads * size).split(2, heads, size)
        start += heads * size
    return parts


def _plan_long(planner: Planner, rule: Mapping[str, Any], conv: Mapping[str, Any]) -> None:
    mixed = planner.scratch(conv["x"].shape, "float32")
    reading = {**conv, "y": mixed, "outputs": True, "in_place": False}
    plan_conv(planner, reading, only_from=rule["chunked_from"])

    gates = {name: planner.scratch(rule["a"].shape, "float32") for name in ("g", "beta")}
    rows = {
        name: planner.matrix(x) for name, x in {"a": rule["a"], "b": rule["b"], **gates}.items()
    }
    options = {"decay": rule["a_log"], "decay_is_log": True, "log_decay": True}
    plan_gating(planner, {**rows, **options, "dt_bias": rule["dt_bias"]})
    plan_chunked(planner, {**rule, **gates, **_split_heads(mixed, rule)})


def _tuned_finish_type(layer: Mapping[str, Any], conv: Mapping[str, Any]) -> str:
    aligned = holds_vectors(layer["z"], 3, 4) and holds_vectors(layer["y"], 3, 4)
    fits = aligned and layer["z"].dtype == conv["x"].dtype and layer["value_dim"] <= _NORM_SPAN
    return tuned_conv_type(conv) if fits else ANY_FLOAT


def _plan_finish(planner: Planner, layer: Mapping[str, Any], conv: Mapping[str, Any]) -> None:
    batch = layer["batch"] if layer["outputs"] else {**layer["batch"], "max_tokens": 0}
    kind = _tuned_finish_type(layer, conv)
    norm_groups = ceil_div(layer["value_heads"], _THREADS // 32) if layer["outputs"] else 0
    busy = math.prod(layer["z"].shape[:2]) * norm_groups > _NORM_RUN * planner.target.cores
    tokens = _NORM_RUN if busy and batch["max_tokens"] > 1 and kind != ANY_FLOAT else 1
    runs, count = cut_into_runs(batch, tokens)
    spread_shift = (count // max(batch["sequences"], 1) or 1).bit_length() - 1
    fields = {
        **conv,
        **layer,
        "conv": conv,
        "state": conv["state"],
        "state_out": conv["state_out"],
        "state_form": state_form(conv["state_out"]),
        "runs": runs,
        "norm_groups": norm_groups,
        "spread_shift": spread_shift,
        "inverse_dim": 1 / layer["value_dim"],
    }
    if kind != ANY_FLOAT and try_finish_decode(planner, fields, kind):
        return
    groups = (count, norm_groups + ceil_div(layer["channels"], _THREADS << spread_shift))
    planner.dispatch("gdn_finish", fields, groups, _THREADS, Type=kind, Tokens=tokens)


def plan_layer(planner: Planner, layer: Mapping[str, Any]) -> None:
    """`layer` holds LayerParams and its arrays."""
    conv = _conv_fields(layer)
    rule = {**layer, "qk_l2norm": True, "method": 0, "operands": layer["qkv"].dtype}
    rule["chunked_from"] = max(layer["chunked_from"], chunked_from(planner.target, rule))

    def new_outputs() -> Tensor | None:
        return planner.scratch(layer["z"].shape, "float32") if layer["outputs"] else None

    stepped = chunked = None
    any_long = layer["batch"]["max_tokens"] >= rule["chunked_from"]
    if any_long:
        chunked = new_outputs()
        _plan_long(planner, {**rule, "o": chunked}, conv)
    if not (any_long and is_uniform(layer)):
        stepped = new_outputs()
        inputs = {**dict.fromkeys("qkv"), "g": layer["a"], "beta": layer["b"]}
        plan_steps(planner, {**rule, **inputs, "o": stepped}, conv)
    _plan_finish(planner, {**rule, "stepped": stepped, "chunked": chunked}, conv)
