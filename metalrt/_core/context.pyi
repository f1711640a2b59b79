from typing import Self, TypedDict, final, type_check_only

@type_check_only
class Facts(TypedDict):
    name: str
    architecture: str
    memory_bytes: int
    max_buffer_bytes: int
    cores: int
    has_matrix: bool

@final
class Context:
    kind: str
    index: int
    def __new__(cls, kind: str, index: int) -> Self: ...
    def facts(self) -> Facts: ...
