"""The ops inside MLX's lazy graph, and a patch for mlx-lm's models.

They are those of `metalrt.ops` that take frameworks' arrays. An MLX kernel writes only new arrays,
so they take no `out` and no `Batch.slots`, and an op with states returns the new ones after its
result. Unless MLX's default device is a Metal GPU, they evaluate their arguments and run on
metalrt's CPU device.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from metalrt.integrations._mlx.ops import OFFERED
from metalrt.integrations._patches.mlx_lm import patch, unpatch

__all__ = ["patch", "unpatch", *OFFERED]
globals().update(OFFERED)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Callable[..., Any]: ...
