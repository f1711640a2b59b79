from metalrt._plan.layout import Layout
from metalrt._plan.plan import Plan

class Program:
    def __init__(self, key: bytes, plan: Plan, tensors: tuple[Layout | None, ...]) -> None: ...
    @property
    def plan(self) -> Plan: ...
