"""Runs an op on MLX arrays on metalrt's CPU device, which reads their memory in place."""

from typing import NoReturn

import mlx.core as mx
import numpy as np

from metalrt._core.launcher import Launcher
from metalrt._transfer import as_numpy
from metalrt.integrations._mlx.states import State


def from_numpy(values: np.ndarray) -> mx.array:
    if values.dtype.name == "bfloat16":
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values)


def _refuse_gradient(*_: object) -> NoReturn:
    raise ValueError(
        "metalrt's ops have no gradient; call model.train() or unpatch(model) to differentiate"
    )


# MLX would take results that came from NumPy for constants, whose gradient is zero.
_computed_from = mx.custom_function(lambda inputs, results: results)
_computed_from.vjp(_refuse_gradient)
_computed_from.jvp(_refuse_gradient)


def run(op: Launcher, arrays: list[object], options: tuple[object, ...]) -> dict[int, mx.array]:
    """The new states and the results, by slot."""
    inputs: list[mx.array] = []
    made: dict[int, np.ndarray] = {}

    def converted(slot: int, array: object) -> object:
        if not isinstance(array, State):
            if not isinstance(array, mx.array):
                return array
            inputs.append(array)
            return as_numpy(array)
        inputs.append(array.array)
        values = np.ascontiguousarray(as_numpy(array.array))  # MLX hides layouts that ops refuse
        if array.new:
            values = made[slot] = np.empty_like(values)
        return values.swapaxes(-1, -2) if array.swapped else values

    results = op.run(tuple(converted(*pair) for pair in enumerate(arrays)), options, None)
    for slot, result in enumerate(op.outs(results), len(arrays)):
        if isinstance(result, np.ndarray):
            made[slot] = result
    return dict(zip(made, _computed_from(inputs, [*map(from_numpy, made.values())]), strict=True))
