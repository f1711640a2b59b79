"""Lists the kernels that the doctor's cases plan for a target, without running any."""

import functools

import numpy as np

from metalrt._cases import all_cases
from metalrt._plan.plan import Target
from metalrt.integrations._torch import upload
from tests.support.plans import plan_of

METAL_TARGETS = (Target("metal", 32, True), Target("metal", 32, False))


def planned(case, target):
    """The kernels that one case dispatches."""
    args, kwargs = case.arguments(np.asarray)
    plan = plan_of(target, getattr(case.modules[0], case.op), *args, **kwargs)
    return {dispatch.kernel for dispatch in plan.dispatches}


@functools.cache
def instantiations(target):
    """The kernels of the doctor's cases, and the one that uploads lists."""
    found = {upload.KERNEL}
    for case in all_cases():
        found |= planned(case, target)
    return tuple(sorted(found))
