from typing import Self

import numpy as np
from typing_extensions import disjoint_base

from metalrt._plan.plan import Bound

@disjoint_base
class Values:
    array: np.ndarray
    def __new__(cls, name: str, data: object, dtype: str) -> Self: ...

def check_bounds(op: str, bounds: tuple[Bound, ...], arrays: list[object]) -> int: ...
