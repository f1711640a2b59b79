"""What a planner knows of a Weight. shaders/linear/layout.h explains the bytes."""

from collections.abc import Sequence
from typing import NamedTuple

TILE_ROWS, BLOCK = 16, 32
CODES_4, CODES_TABLE, CODES_5, CODES_6, CODES_8, CODES_F16, CODES_BF16, CODES_F32 = range(8)
_BITS = (4, 4, 5, 6, 8, 16, 16, 32)
_PART_ALIGNMENT = 128


class Layout(NamedTuple):
    codes: int
    affine: bool = False
    subs: int = 0
    group_shift: int = 0
    scale_dtype: str = "float16"

    @property
    def dense(self) -> bool:
        return self.codes >= CODES_F16

    @property
    def head_bytes(self) -> int:
        row = (4 if self.scale_dtype == "float32" else 2) + (self.subs << self.group_shift)
        return 0 if self.dense else TILE_ROWS * row << self.affine

    @property
    def group_bytes(self) -> int:
        return self.head_bytes + (TILE_ROWS * BLOCK * _BITS[self.codes] // 8 << self.group_shift)

    def tile_bytes(self, width: int) -> int:
        return -(-width // (BLOCK << self.group_shift)) * self.group_bytes


class Part(NamedTuple):
    """Rows that have one layout. `rows` and `tiles` are each expert's."""

    layout: Layout
    offset: int
    tile_bytes: int
    first_row: int
    rows: int
    first_tile: int
    tiles: int


class Packing(NamedTuple):
    """A whole Weight: [N, K], or [E, N, K] with one part."""

    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    nbytes: int

    @property
    def experts(self) -> int:
        return self.shape[0] if len(self.shape) == 3 else 1

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def width(self) -> int:
        return self.shape[-1]
