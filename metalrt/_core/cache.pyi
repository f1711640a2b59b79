CAPACITY: int

class PlanCache:
    def __len__(self) -> int: ...
