"""What a planner knows of a Weight. shaders/linear/layout.h explains the bytes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from metalrt._dtypes import CODES, SIZES
from metalrt._plan.layout import Layout
from metalrt.ops._linear import kernels

TILE_ROWS, BLOCK = kernels.TILE_ROWS, kernels.BLOCK
_BITS = {
    kernels.CODES_2: 2,
    kernels.CODES_3: 3,
    kernels.CODES_4: 4,
    kernels.CODES_TABLE: 4,
    kernels.CODES_5: 5,
    kernels.CODES_6: 6,
    kernels.CODES_8: 8,
    kernels.CODES_ODD: 4,
    kernels.CODES_FP4: 4,
    kernels.CODES_F16: 16,
    kernels.CODES_BF16: 16,
    kernels.CODES_F32: 32,
}


class Encoding(NamedTuple):
    """The fields of `struct WeightLayout` from which the others follow."""

    codes: int
    affine: bool = False
    subs: int = 0
    group_shift: int = 0
    scale_dtype: str = "float16"

    @property
    def dense(self) -> bool:
        return self.codes >= kernels.CODES_F16

    @property
    def head_bytes(self) -> int:
        row = SIZES[self.scale_dtype] + (self.subs << self.group_shift)
        return 0 if self.dense else TILE_ROWS * row << self.affine

    @property
    def group_bytes(self) -> int:
        return self.head_bytes + (TILE_ROWS * BLOCK * _BITS[self.codes] // 8 << self.group_shift)

    def tile_bytes(self, width: int) -> int:
        return -(-width // (BLOCK << self.group_shift)) * self.group_bytes


class Part(NamedTuple):
    """Rows that have one layout. `rows` and `tiles` are each expert's."""

    layout: Encoding
    offset: int
    tile_bytes: int
    first_row: int
    rows: int
    first_tile: int
    tiles: int

    def struct(self) -> kernels.WeightPart:
        layout = self.layout
        return kernels.WeightPart(
            self.offset,
            self.tile_bytes,
            self.first_row,
            self.rows,
            self.first_tile,
            kernels.WeightLayout(
                layout.codes,
                layout.affine,
                layout.subs,
                layout.group_shift,
                CODES[layout.scale_dtype],
                layout.head_bytes,
                layout.group_bytes,
            ),
            self.tiles,
        )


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


class Packed(NamedTuple):
    """A Weight, as an argument of a plan."""

    data: Layout  # uint8 [nbytes]
    packing: Packing


class Input(NamedTuple):
    """Rows of activations, and the norm that they go through."""

    x: Layout
    norm: Layout | None = None
    eps: float = 0


class FeedForward(NamedTuple):
    """The routed experts of a layer, or its shared one."""

    gate: Packed
    up: Packed
    down: Packed
    gating: kernels.Gating
    down_bias: Layout | None = None  # [E, K]


class Routing(NamedTuple):
    """Each row's experts and their weights, as contiguous arrays."""

    chosen: Layout  # [M, k]
    shares: Layout  # [M, k]
    shared_shares: Layout | None = None  # [M]: the shared expert's, on a GPU


def arrange(matrices: Sequence[tuple[Encoding, tuple[int, ...]]]) -> Packing:
    """Lays matrices of one width end to end, each with its layout and shape.

    Neighbours of one layout become one part, unless padding would lie between them.
    """
    *experts, _, width = matrices[0][1]
    parts: list[Part] = []
    end = Part(matrices[0][0], 0, 0, 0, 0, 0, 0)
    for layout, shape in matrices:
        rows, tile_bytes = shape[-2], layout.tile_bytes(width)
        tiles = -(-rows // TILE_ROWS)
        part = Part(layout, end.offset, tile_bytes, end.first_row, rows, end.first_tile, tiles)
        end = end._replace(
            offset=end.offset + math.prod(experts) * tiles * tile_bytes,
            first_row=end.first_row + rows,
            first_tile=end.first_tile + tiles,
        )
        if parts and parts[-1].layout == layout and parts[-1].rows % TILE_ROWS == 0:
            last = parts.pop()
            part = last._replace(rows=last.rows + rows, tiles=last.tiles + tiles)
        parts.append(part)
    return Packing((*experts, end.first_row, width), tuple(parts), end.offset)
