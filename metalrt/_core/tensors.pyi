from types import ModuleType
from typing import Self, final

@final
class TensorReader:
    def __new__(
        cls, torch: ModuleType, types: tuple[type, ...], device_type: int, device_id: int
    ) -> Self: ...
