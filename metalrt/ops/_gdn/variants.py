"""Chooses the variant of a Gated DeltaNet shader that suits the arrays' dtypes and layouts."""

from typing import NamedTuple

from metalrt._plan.layout import Layout, ceil_div, given
from metalrt.ops._gdn import kernels
from metalrt.ops._gdn.kernels import ConvParams, DeltaRuleParams, LayerParams

ANY_FLOAT = "ANY_FLOAT"  # as a kernel's `Type`; see shaders/common/strided_floats.h
THREADS = kernels.THREADS
COLUMNS = 2  # of the state, that a team of threads usually holds


class Fusion(NamedTuple):
    """What a stepping kernel takes over from the layer: the convolution and the gates."""

    conv: ConvParams
    a_log: Layout
    dt_bias: Layout


def holds_vectors(array: Layout | None, axis: int, count: int) -> bool:
    """Whether an axis can be read `count` elements at a time, by aligned loads."""
    if array is None:
        return True
    starts = array.narrow(axis, 0, 1).alignment
    whole = array.shape[axis] % count == 0
    return array.unit_stride(axis) and whole and starts >= count * array.itemsize


def state_form(state: Layout | None) -> int:
    """The `enum StateForm` of a conv state."""
    if state is None:
        return kernels.SCATTERED
    if state.shape[2] == state.strides[1] == kernels.TAPS and holds_vectors(state, 2, kernels.TAPS):
        return kernels.BY_CHANNEL
    return kernels.BY_INPUT if holds_vectors(state, 1, 4) else kernels.SCATTERED


def conv_type(conv: ConvParams) -> str:
    """The `Type` for a kernel that reads these ConvParams; conv_channel.h has the conditions."""
    alike = len({array.dtype for array in (conv.x, conv.weight, conv.state) if array}) == 1
    usual = alike and conv.width == kernels.TAPS and given(conv.weight).contiguous
    aligned = holds_vectors(conv.weight, 1, kernels.TAPS) and holds_vectors(conv.x, 2, 4)
    return given(conv.x).dtype.upper() if usual and aligned else ANY_FLOAT


def finish_type(layer: LayerParams, conv: ConvParams) -> str:
    aligned = holds_vectors(layer.z, 3, 4) and holds_vectors(layer.y, 3, 4)
    fits = given(layer.z).dtype == given(conv.x).dtype and layer.value_dim <= kernels.SPAN
    return conv_type(conv) if aligned and fits else ANY_FLOAT


def norm_groups(layer: LayerParams) -> int:
    """The threadgroups that norm one token, at a head for each SIMD group."""
    return ceil_div(layer.value_heads, THREADS // 32) if layer.outputs else 0


def padded_keys(rule: DeltaRuleParams) -> int:
    """Keys are padded with zeros to this width."""
    return next(width for width in (64, 128, 256) if width >= rule.key_dim)


def along_k(rule: DeltaRuleParams) -> bool:
    return not given(rule.state).unit_stride(3)


def moves_vectors(rule: DeltaRuleParams, columns: int) -> list[bool]:
    """Whether the input state, and then the output state, allows a kernel's wide accesses."""
    whole = rule.key_dim % 4 == 0 and rule.value_dim % columns == 0
    axis, count = (2, 4) if along_k(rule) else (3, columns)
    return [whole and holds_vectors(x, axis, count) for x in (rule.state, rule.state_out)]


def step_type(rule: DeltaRuleParams, fusion: Fusion | None) -> str:
    """The `Type` for a stepping kernel; delta_steps.metal has the conditions."""
    whole = rule.key_dim == padded_keys(rule) and rule.value_dim % (kernels.TEAMS * COLUMNS) == 0
    axis, line = (3, rule.key_dim) if along_k(rule) else (2, rule.value_dim)
    dense = all(given(x).strides[axis] == line for x in (rule.state, rule.state_out))
    if not (whole and dense and all(moves_vectors(rule, COLUMNS))):
        return ANY_FLOAT
    if fusion is not None:
        return conv_type(fusion.conv)
    q, k, v = map(given, (rule.q, rule.k, rule.v))
    alike = all(x.dtype == v.dtype and holds_vectors(x, 3, 4) for x in (q, k, v))
    return v.dtype.upper() if alike else ANY_FLOAT
