from typing import TypedDict, final, type_check_only

@type_check_only
class Facts(TypedDict):
    name: str
    architecture: str
    memory_bytes: int
    max_buffer_bytes: int
    cores: int
    has_matrix: bool
    has_bfloat: bool

@final
class Context:
    kind: str
    index: int
    def __init__(self, kind: str, index: int) -> None: ...
    def facts(self) -> Facts: ...
