"""Plans the kernels that shaders/gdn/decode.h describes. Each function says whether it could."""

from collections.abc import Mapping
from typing import Any

from metalrt._batch import FIELDS
from metalrt._dtypes import CODES
from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.tuned import ANY_FLOAT, TAPS, holds_vectors, state_form

_THREADS = 128
_TEAMS = _THREADS // 8
_GRID_ROWS = 32768
_MOST_HEADS = 2**15  # for which `head_inverse` is exact
_MOST_KEYS = 128


def _fits(fields: Mapping[str, Any], *arrays: Tensor | None) -> bool:
    """Whether this is a decode step, whose states are alike and whose strides fit 32 bits."""
    batch, state = fields["batch"], fields["state"]
    steps = [step for array in arrays if array is not None for step in array.strides]
    return (
        batch["max_tokens"] == 1
        and (batch["tokens"] == 1 or batch["offsets_step"] >= 0)
        and state is not None
        and state.strides == fields["state_out"].strides
        and all(abs(step) < 2**31 for step in (*steps, *state.strides[1:]))
    )


def _grid(batch: Mapping[str, Any], groups: int) -> tuple[int, int, int]:
    return groups, min(batch["sequences"], _GRID_ROWS), ceil_div(batch["sequences"], _GRID_ROWS)


def _is_whole(fields: Mapping[str, Any]) -> bool:
    batch = fields["batch"]
    plain = all(fields[name] is None for name in FIELDS) and not batch["all_fresh"]
    return (
        plain and bool(fields["outputs"]) and batch["sequences"] <= min(batch["pool"], _GRID_ROWS)
    )


def _token_steps(tensor: Tensor | None) -> dict[str, int]:
    """Either B or T is 1, and has a stride of 0."""
    rows, tokens, head = (0, 0, 0) if tensor is None else tensor.strides[:3]
    return {"token": rows + tokens, "head": head}


def _vector_fields(name: str, tensor: Tensor | None) -> dict[str, int]:
    step, dtype = (0, 0) if tensor is None else (tensor.strides[0], CODES[tensor.dtype])
    return {f"{name}_step": step, f"{name}_dtype": dtype}


def _fused_fields(rule: Mapping[str, Any], conv: Mapping[str, Any] | None) -> dict[str, Any]:
    fields = {
        **_vector_fields("a_log", rule["a_log"]),
        **_vector_fields("dt_bias", rule["dt_bias"]),
    }
    steps = (
        "conv_slot_step",
        "conv_channel_step",
        "conv_past_step",
        "weight_channel_step",
        "tap_step",
    )
    if conv is None:
        others = "history", "state_form", "width", "conv_dtype", "weight_dtype"
        return fields | dict.fromkeys((*steps, *others), 0)
    state, weight = conv["state"], conv["weight"]
    return fields | {
        **dict(zip(steps, (*state.strides, *weight.strides), strict=True)),
        "history": state.shape[2],
        "state_form": state_form(state),
        "width": conv["width"],
        "conv_dtype": CODES[state.dtype],
        "weight_dtype": CODES[weight.dtype],
    }


def try_delta_decode(
    planner: Planner, rule: Mapping[str, Any], conv: Mapping[str, Any] | None, kind: str, keys: int
) -> bool:
    """`rule` holds DeltaRuleParams and all the kernel's arrays. K is padded to `keys`."""
    arrays = [rule[name] for name in ("q", "k", "v", "g", "beta", "o", "a_log", "dt_bias")]
    if conv is not None:
        if conv["width"] > TAPS:
            return False
        arrays += [conv["state"].narrow(0, 0, 1), conv["weight"]]
    small = rule["key_dim"] <= _MOST_KEYS and rule["value_heads"] <= _MOST_HEADS
    if not (small and rule["chunked_from"] > 1 and _fits(rule, *arrays)):
        return False

    state = rule["state"]
    along_k = not state.unit_stride(3)
    line = state.strides[3 if along_k else 2]
    if abs(line) * (max(state.shape[2:]) + _THREADS) >= 2**30:
        return False
    # While the GPU has room for them, more threads with less to do shorten the step.
    groups = rule["batch"]["sequences"] * rule["value_heads"] * rule["value_dim"] // _TEAMS
    columns = 1 if groups <= 8 * planner.target.cores else 2
    slices = ceil_div(rule["value_dim"], _TEAMS * columns)
    slice_shift = (slices - 1).bit_length()
    key_dim, value_dim = state.shape[2:]
    width = 4 if along_k else columns
    divisor = rule["key_heads"] if rule["tiled"] else rule["value_heads"] // rule["key_heads"]
    fields = {
        **rule,
        **_fused_fields(rule, conv),
        **{f"{name}_steps": _token_steps(rule[name]) for name in ("g", "beta", "o")},
        "inputs": [_token_steps(rule[name]) for name in "qkv"],
        "dtypes": [CODES[rule[name].dtype] for name in "qkv"],
        "line": line,
        "whole_vectors": not (key_dim % 4 or value_dim % columns or line % width),
        "slot_step": state.strides[0],
        "head_step": state.strides[1],
        "slice_shift": slice_shift,
        "head_inverse": ceil_div(2**31, divisor),
        "g_dtype": CODES[rule["g"].dtype],
        "beta_dtype": CODES[rule["beta"].dtype],
    }
    planner.dispatch(
        "delta_decode",
        fields,
        _grid(rule["batch"], rule["value_heads"] << slice_shift),
        _THREADS,
        Type=kind,
        Keys=keys,
        Line=0 if kind == ANY_FLOAT else line,
        Columns=columns,
        AlongK=along_k,
        Fused=conv is not None,
        Whole=_is_whole(rule) and slices == 1 << slice_shift,
    )
    return True


def _conv_fields(conv: Mapping[str, Any]) -> dict[str, Any] | None:
    """ConvDecodeParams and its arrays, if the call fits them."""
    if conv["history"] > TAPS or not _fits(conv, conv["x"], conv["y"], conv["bias"]):
        return None
    return {
        **conv,
        **dict(zip(("slot_step", "channel_step", "past_step"), conv["state"].strides, strict=True)),
        **{f"{name}_step": _token_steps(conv[name])["token"] for name in "xy"},
        **_vector_fields("bias", conv["bias"]),
        "has_bias": conv["bias"] is not None,
        "state_form": state_form(conv["state_out"]),
    }


def try_conv_decode(planner: Planner, conv: Mapping[str, Any]) -> bool:
    """`conv` holds ConvParams and its arrays, which are token-major with the usual filters."""
    fields = _conv_fields(conv)
    if fields is None:
        return False
    grid = _grid(conv["batch"], ceil_div(conv["channels"], _THREADS))
    kind = conv["x"].dtype.upper()
    planner.dispatch("conv_decode", fields, grid, _THREADS, Type=kind, Whole=_is_whole(conv))
    return True


def try_finish_decode(planner: Planner, finish: Mapping[str, Any], kind: str) -> bool:
    """`finish` holds LayerFinishParams and its arrays, in the tuned layout of `kind`."""
    conv, norm = _conv_fields(finish["conv"]), finish["norm"]
    tuned_norm = norm.dtype == finish["z"].dtype and holds_vectors(norm, 0, 4)
    if conv is None or not tuned_norm or not _fits(finish, finish["z"], finish["y"]):
        return False
    steps = {f"{name}_steps": _token_steps(finish[name]) for name in "zy"}
    fields = {**finish, **steps, "conv": conv, "o": finish["stepped"]}
    grid = _grid(conv["batch"], finish["norm_groups"] + ceil_div(conv["channels"], _THREADS))
    planner.dispatch("finish_decode", fields, grid, _THREADS, Type=kind, Whole=_is_whole(conv))
    return True
