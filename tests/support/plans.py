"""Asks an op for its plan, on any target and with no memory behind the arrays."""

from metalrt._core.launcher import Delegate
from metalrt._plan.layout import Layout


def packed(*shape, dtype="bfloat16"):
    return Layout.packed("", 0, shape, dtype)


def plan_of(target, function, *args, **kwargs):
    """The plan of a call of a public function."""
    plans = []

    def ask(op, arrays, options):
        plans.append(op.plan(target, arrays, options))
        return plans[0].results

    function(*args, **kwargs, out=Delegate(ask))
    return plans[0]


def scratch_bytes(plan):
    return sum(array.size * array.itemsize for array in plan.scratch)
