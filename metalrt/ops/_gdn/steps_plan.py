"""Plans the gated delta rule token by token on a GPU, and decides which sequences take it."""

from collections.abc import Mapping
from typing import Any

from metalrt._plan.planner import Planner, ceil_div
from metalrt._plan.tensor import Tensor
from metalrt.ops._gdn.decode_plan import try_delta_decode
from metalrt.ops._gdn.tuned import ANY_FLOAT, holds_vectors, state_form, tuned_conv_type

_THREADS = 128
_TEAMS = _THREADS // 8
_WIDTHS = (64, 128, 256)  # keys are padded with zeros to one of these
_WINDOW = 8
_COLUMNS = 2
_WIDE = 4
_NO_CONV = {
    **dict.fromkeys(("channels", "width", "history", "silu", "in_place", "outputs"), 0),
    **dict.fromkeys(("x", "y", "weight", "bias", "state", "state_out")),
}


def _moves_vectors(state: Tensor, along_k: bool, columns: int) -> bool:
    whole = state.shape[2] % 4 == 0 and state.shape[3] % columns == 0
    return whole and (holds_vectors(state, 2, 4) if along_k else holds_vectors(state, 3, columns))


def _tuned_inputs_type(rule: Mapping[str, Any]) -> str:
    inputs = [rule[name] for name in "qkv"]
    alike = all(x.dtype == rule["v"].dtype and holds_vectors(x, 3, 4) for x in inputs)
    return str(rule["v"].dtype).upper() if alike else ANY_FLOAT


def plan_steps(
    planner: Planner, rule: Mapping[str, Any], conv: Mapping[str, Any] | None = None
) -> None:
    """Steps through the sequences shorter than `chunked_from`.

    `rule` holds DeltaRuleParams and its arrays. Given ConvParams as `conv`, the kernel is fused, as
    DeltaStepParams describes; otherwise it also zeroes the outputs outside every sequence.
    """
    batch, state = rule["batch"], rule["state"]
    keys = next(width for width in _WIDTHS if width >= rule["key_dim"])
    states = state, rule["state_out"]
    along_k = not state.unit_stride(3)
    columns = _COLUMNS
    loads, stores = (_moves_vectors(x, along_k, columns) for x in states)
    whole = rule["key_dim"] == keys and rule["value_dim"] % (_TEAMS * columns) == 0
    kind = ANY_FLOAT
    line = rule["key_dim" if along_k else "value_dim"]
    dense = all(x.strides[3 if along_k else 2] == line for x in states)
    if whole and dense and loads and stores:
        kind = _tuned_inputs_type(rule) if conv is None else tuned_conv_type(conv)
    if conv is None:
        arrays = dict.fromkeys(("weight", "conv_state", "a_log", "dt_bias"))
    else:
        arrays = {**dict.fromkeys("qkv", conv["x"]), "weight": conv["weight"]}
    if try_delta_decode(planner, {**rule, **arrays}, conv, kind, keys):
        return

    # With threadgroups to spare, wider slices share the work on q and k, and read longer rows.
    groups = batch["sequences"] * rule["value_heads"] * rule["value_dim"] // (_TEAMS * columns)
    can_widen = kind != ANY_FLOAT and keys <= 128 and rule["value_dim"] % (_TEAMS * _WIDE) == 0
    if (
        can_widen
        and groups > 8 * planner.target.cores
        and all(_moves_vectors(x, along_k, _WIDE) for x in states)
    ):
        columns = _WIDE
    tokens = _WINDOW // 2 if kind == ANY_FLOAT else _WINDOW
    slice_shift = (ceil_div(rule["value_dim"], _TEAMS * columns) - 1).bit_length()
    group_size = rule["value_heads"] // rule["key_heads"]
    fields = {
        **rule,
        **arrays,
        "rule": rule,
        "conv": {**_NO_CONV, "batch": batch} if conv is None else conv,
        "state_form": 0 if conv is None else state_form(conv["state"]),
        "group_size": group_size,
        "slice_shift": slice_shift,
        "loads_vectors": loads,
        "stores_vectors": stores,
    }
    planner.dispatch(
        "delta_steps",
        fields,
        (batch["sequences"] << slice_shift, group_size, rule["key_heads"]),
        _THREADS,
        Type=kind,
        Keys=keys,
        Line=0 if kind == ANY_FLOAT else line,
        Columns=columns,
        Tokens=tokens,
        AlongK=along_k,
        Fused=conv is not None,
    )
