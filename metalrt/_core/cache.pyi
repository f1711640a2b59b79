from typing_extensions import disjoint_base

CAPACITY: int

@disjoint_base
class PlanCache:
    def __len__(self) -> int: ...
