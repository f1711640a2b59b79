"""Lists the kernels that the doctor's cases plan for a target, without running any."""

import functools

import numpy as np

from metalrt import ops
from metalrt._cases import all_cases, map_arrays
from metalrt._dtypes import name_of, to_numpy
from metalrt._plan.copy import UNIT_TYPES
from metalrt._plan.host import Host
from metalrt._plan.plan import Target
from metalrt._shading.kernels import Kernel
from metalrt.integrations._torch import upload as _upload

METAL_TARGETS = (Target("metal", 32, True, True), Target("metal", 32, False, False))


class _Array:
    def __init__(self, host, values):
        self._metalrt_host = host
        self.values = values
        self.shape, self.ndim, self.dtype = values.shape, values.ndim, values.dtype


class _Recorder(Host):
    def __init__(self, target):
        self.target = target
        self.kernels = set()

    def describe(self, array):
        values = array.values
        strides = [stride // values.itemsize for stride in values.strides]
        return values.ctypes.data, values.shape, strides, name_of(values.dtype)

    def empty(self, shape, dtype):
        return _Array(self, np.empty(shape, to_numpy(dtype)))

    def upload(self, values):
        return _Array(self, values.copy(order="K"))

    def launch(self, plan, arrays):
        self.kernels.update(dispatch.kernel for dispatch in plan.dispatches)


def planned(case, target):
    """The kernels that one case dispatches."""
    recorder = _Recorder(target)
    args, kwargs = map_arrays(recorder.upload, (case.args, case.kwargs))
    getattr(ops, case.op)(*args, **kwargs)
    return recorder.kernels


@functools.cache
def instantiations(target, *families):
    """The kernels of the doctor's cases, or of some families', and those that move data."""
    found = {
        _upload.KERNEL,
        *(Kernel("strided_copy", (unit,), 256) for unit in UNIT_TYPES.values()),
    }
    for case in all_cases(*families):
        found |= planned(case, target)
    return tuple(sorted(found))
