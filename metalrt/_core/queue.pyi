from collections.abc import Callable
from typing import Self, TypeVar, final

from typing_extensions import disjoint_base

from metalrt._core.cache import PlanCache
from metalrt._core.context import Context
from metalrt._core.sink import Sink
from metalrt._device import Device

_T = TypeVar("_T")

@disjoint_base
class Queue(Sink):
    context: Context
    device: Device
    plans: PlanCache
    inherited: bool
    dispatches: int
    barriers: int
    waits: int
    replays: int
    def __new__(cls, context: Context, device: Device) -> Self: ...
    def live_bytes(self) -> int: ...
    def free_bytes(self) -> int: ...
    def flush(self) -> None: ...
    def synchronize(self) -> None: ...
    def run_alone(self, function: Callable[[], _T]) -> _T: ...

@final
class CpuQueue(Queue): ...
