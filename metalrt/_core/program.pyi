from metalrt._plan.plan import Plan
from metalrt._plan.tensor import Tensor

class Program:
    def __init__(self, key: bytes, plan: Plan, tensors: tuple[Tensor | None, ...]) -> None: ...
    @property
    def plan(self) -> Plan: ...
