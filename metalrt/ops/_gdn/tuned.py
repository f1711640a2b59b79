"""Tells whether arrays have the layouts for which the Gated DeltaNet shaders are tuned."""

from collections.abc import Mapping
from typing import Any

from metalrt._plan.tensor import Tensor

ANY_FLOAT = "ANY_FLOAT"  # as a kernel's `Type`; see shaders/common/strand.h
TAPS = 4


def holds_vectors(tensor: Tensor | None, axis: int, count: int) -> bool:
    """Whether an axis can be read `count` elements at a time, by aligned loads."""
    if tensor is None:
        return True
    starts = tensor.narrow(axis, 0, 1).alignment
    whole = tensor.shape[axis] % count == 0
    return tensor.unit_stride(axis) and whole and starts >= count * tensor.itemsize


def state_form(state: Tensor | None) -> int:
    """The `enum StateForm` of a conv state."""
    if state is None:
        return 0
    if state.shape[2] == TAPS and state.strides[1] == TAPS and holds_vectors(state, 2, TAPS):
        return 1
    return 2 if holds_vectors(state, 1, 4) else 0


def has_usual_filters(conv: Mapping[str, Any]) -> bool:
    """Whether the weight is a contiguous [C, TAPS], and it and the state have x's dtype."""
    x, weight, state = conv["x"], conv["weight"], conv["state"]
    alike = weight.dtype == x.dtype and (state is None or state.dtype == x.dtype)
    return bool(alike and conv["width"] == TAPS and weight.contiguous)


def tuned_conv_type(conv: Mapping[str, Any]) -> str:
    """The `Type` for a kernel that reads these ConvParams; conv_channel.h has the conditions."""
    aligned = holds_vectors(conv["weight"], 1, TAPS) and holds_vectors(conv["x"], 2, 4)
    return conv["x"].dtype.upper() if has_usual_filters(conv) and aligned else ANY_FLOAT
