from collections.abc import Callable
from typing import Self, final

@final
class TensorReader:
    def __new__(
        cls,
        capsule: object,
        types: tuple[type, ...],
        grad_enabled: Callable[[], bool],
        device_type: int,
        device_id: int,
    ) -> Self: ...
