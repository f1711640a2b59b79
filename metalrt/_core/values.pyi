from typing import Self

import numpy as np
from typing_extensions import disjoint_base

@disjoint_base
class Values:
    def __new__(cls, name: str, data: object, dtype: str) -> Self: ...
    @property
    def array(self) -> np.ndarray: ...
    @property
    def low(self) -> float: ...
    @property
    def high(self) -> float: ...
