"""Plans a decode step of the gated delta rule, in the tuned layout, on a GPU."""

from collections.abc import Mapping
from typing import Any

from metalrt._dtypes import CODES
from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._conv_plan import state_form

_THREADS = 128
_COLUMNS = 2
_EARLY = True
_GRID_ROWS = 32768
_MOST_HEADS = 2**15  # for which `head_inverse` is exact
_MOST_KEYS = 128


def _narrow_strides(tensor: Tensor | None, first_axis: int = 0) -> bool:
    return tensor is None or all(abs(step) < 2**31 for step in tensor.strides[first_axis:])


def can_decode(rule: Mapping[str, Any], conv: Mapping[str, Any] | None) -> bool:
    """Whether a call that has the tuned layout also fits DeltaDecodeParams."""
    batch = rule["batch"]
    arrays = [rule[name] for name in ("q", "k", "v", "g", "beta", "o")]
    states = [rule["state"]]
    if conv is not None:
        arrays += conv["x"], rule["a_log"], rule["dt_bias"]
        states.append(conv["state"])
    return (
        batch["max_tokens"] == 1 < rule["chunked_from"]
        and (batch["tokens"] == 1 or batch["offsets_step"] >= 0)
        and rule["key_dim"] <= _MOST_KEYS
        and rule["value_heads"] <= _MOST_HEADS
        and rule["state"].strides == rule["state_out"].strides
        and all(map(_narrow_strides, arrays))
        and all(_narrow_strides(state, 1) for state in states)
    )


def _token_steps(tensor: Tensor | None) -> dict[str, int]:
    """Either B or T is 1, and has a stride of 0."""
    rows, tokens, head = (0, 0, 0) if tensor is None else tensor.strides[:3]
    return {"token": rows + tokens, "head": head}


def _fused_fields(rule: Mapping[str, Any], conv: Mapping[str, Any] | None) -> dict[str, Any]:
    steps = (0, 0, 0) if conv is None else conv["state"].strides
    fields = dict(zip(("conv_slot_step", "conv_channel_step", "conv_past_step"), steps, strict=True))
    fields["history"] = 0 if conv is None else conv["history"]
    fields["state_form"] = 0 if conv is None else state_form(conv["state"])
    for name in ("a_log", "dt_bias"):
        fields[f"{name}_step"] = 0 if conv is None else rule[name].strides[0]
        fields[f"{name}_dtype"] = 0 if conv is None else CODES[rule[name].dtype]
    return fields


def plan_decode(
    planner: Planner, rule: Mapping[str, Any], conv: Mapping[str, Any] | None, kind: str
) -> None:
    """`rule` holds DeltaRuleParams and all the kernel's arrays, and `kind` is its `Type`."""
    state, sequences = rule["state"], rule["batch"]["sequences"]
    along_k = not state.unit_stride(3)
    slice_shift = (rule["value_dim"] // (_THREADS // 8 * _COLUMNS) - 1).bit_length()
    divisor = rule["key_heads"] if rule["tiled"] else rule["value_heads"] // rule["key_heads"]
    params = {
        **rule,
        **_fused_fields(rule, conv),
        **{f"{name}_steps": _token_steps(rule[name]) for name in ("g", "beta", "o")},
        "inputs": [_token_steps(rule[name]) for name in "qkv"],
        "slot_step": state.strides[0],
        "head_step": state.strides[1],
        "slice_shift": slice_shift,
        "head_inverse": ceil_div(2**31, divisor),
        "g_dtype": CODES[rule["g"].dtype],
        "beta_dtype": CODES[rule["beta"].dtype],
    }
    rows = min(sequences, _GRID_ROWS)
    planner.dispatch(
        "delta_decode",
        params,
        (rule["value_heads"] << slice_shift, rows, ceil_div(sequences, _GRID_ROWS)),
        _THREADS,
        Type=kind,
        Keys=rule["key_dim"],
        Line=state.strides[3 if along_k else 2],
        Early=_EARLY,
        Columns=_COLUMNS,
        Threads=_THREADS,
        AlongK=along_k,
        Fused=conv is not None,
    )
