"""Asks an op for its plan, on any target and with no memory behind the arrays."""

import numpy as np

from metalrt._core.launcher import Delegate
from metalrt._core.values import Values
from metalrt._dtypes import name_of
from metalrt._plan.layout import Layout


def packed(*shape, dtype="bfloat16"):
    return Layout.packed("", 0, shape, dtype)


def layouts_of(op, arrays):
    """Of Layouts, NumPy arrays, Buffers (taken to be aligned), and numbers or lists."""

    def layout(slot, array):
        name, list_dtype = op.names[slot], op.list_dtypes[slot]
        if isinstance(array, Layout):
            return array._replace(name=name, slot=slot)
        if list_dtype and isinstance(array, int | float | list | tuple | range | np.generic):
            array = Values(name, array, list_dtype)
        array = array.array if isinstance(array, Values) else array
        start = array.ctypes.data % 16 if isinstance(array, np.ndarray) else 0
        whole = Layout(name, slot, (), (), name_of(array.dtype), start)
        return whole._viewed(array.shape, array.strides)

    return [None if array is None else layout(slot, array) for slot, array in enumerate(arrays)]


def plan_of(target, function, *args, **kwargs):
    """The plan of a call of a public function."""
    plans = []

    def ask(op, arrays, options):
        plans.append(op.plan(target, layouts_of(op, (*arrays, *op.outs(None))), options))
        return plans[0].results

    function(*args, **kwargs, out=Delegate(ask))
    return plans[0]


def scratch_bytes(plan):
    return sum(array.size * array.itemsize for array in plan.scratch)
