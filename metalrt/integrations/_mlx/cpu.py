"""Runs an op on MLX arrays on metalrt's CPU device, which reads their memory in place."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from metalrt._dtypes import to_numpy
from metalrt.integrations._mlx.arguments import NewState, State, converted_in, invoke


def as_numpy(argument: Any) -> Any:
    array, swapped = argument if isinstance(argument, State) else (argument, False)
    if array.dtype == mx.bfloat16:
        values = np.asarray(array.view(mx.uint16)).view(to_numpy("bfloat16"))
    else:
        values = np.asarray(array)
    if isinstance(argument, NewState):
        values = np.empty(values.shape, values.dtype)
    elif isinstance(argument, State):
        values = np.ascontiguousarray(values)  # the ops refuse some layouts, which MLX hides
    return values.swapaxes(-1, -2) if swapped else values


def from_numpy(values: np.ndarray) -> mx.array:
    if values.dtype.name == "bfloat16":
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values)


def on_cpu(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result, *states = invoke(op, args, kwargs, as_numpy)
    forms = [value for value in kwargs.values() if isinstance(value, NewState)]
    states = [s.swapaxes(-1, -2) if f.swapped else s for s, f in zip(states, forms, strict=True)]
    return converted_in((result, *states), (np.ndarray,), from_numpy)
