"""Written by scripts/kernels from the sources of family `linear`. Do not edit it."""
# fmt: off

from typing import Final, NamedTuple

from metalrt._plan.dispatches import Dispatches, Grid
from metalrt._plan.layout import Layout

class WeightLayout(NamedTuple):
    codes: int = 0
    affine: int = 0
    subs: int = 0
    group_shift: int = 0
    scale_dtype: int = 0
    head_bytes: int = 0
    group_bytes: int = 0

class WeightPart(NamedTuple):
    offset: int = 0
    tile_bytes: int = 0
    first_row: int = 0
    rows: int = 0
    first_tile: int = 0
    layout: WeightLayout = WeightLayout()
    tiles: int = 0
