from typing_extensions import CapsuleType

from metalrt._core.buffer import Buffer
from metalrt._core.queue import Queue

def device_of(queue: Queue) -> tuple[int, int]: ...
def export(
    buffer: Buffer,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> CapsuleType: ...
def wrap(queue: Queue, producer: object) -> Buffer: ...
