from collections.abc import Callable

class TensorReader:
    def __init__(
        self,
        capsule: object,
        types: tuple[type, ...],
        grad_enabled: Callable[[], bool],
        device_type: int,
        device_id: int,
    ) -> None: ...
