"""A checkpoint of random weights, for timing a model's shape with nothing to download."""

import functools
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from metalrt import _dtypes
from metalrt.models._checkpoints.tensors import ALL, FLOATS, Shape, Tensor
from metalrt.ops._linear.sources import GGUF_TYPES

FORMATS = (*GGUF_TYPES, "MLX4", "MLX5", "MLX6", "MLX8")
# The bytes at which a block has float16 numbers, unless it only starts with one, and the multiple
# of its scale that each is. The second is a minimum, which centres the codes.
_SCALES: dict[str, dict[int, float]] = {
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}
_MLX_GROUP = 64
_STARTS = 4096
_GAIN = re.compile(r"norm\w*\.weight$|scal(e|ar)$")
_TAPS = 4  # rows that short are those of a convolution


class RandomTensors:
    """A `Container` that has whatever it is asked for. `taken` lists that.

    Drawing billions of weights would take minutes, so each row of a matrix is a window on one run
    of blocks, a block further on than the row before. A product keeps the size of its input.
    """

    kind: Literal["safetensors", "gguf", "random"] = "random"
    path = Path("random weights")

    def __init__(self, format: str = "F16", seed: int = 0) -> None:
        if format not in FORMATS:
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
        self.format, self.seed = format, seed
        self.taken: dict[str, Tensor] = {}
        self.mlx = format.startswith("MLX")
        self.block = _MLX_GROUP if self.mlx else GGUF_TYPES[format].weights
        self.runs = functools.cache(self._run)
        self.spread = 1.0
        if format not in FLOATS:
            self.spread = float(self._windows((1024, 256), 1.0, 0).floats().std())

    def shape(self, name: str) -> None:
        return None

    def error(self, name: str, cause: str) -> ValueError:
        return ValueError(f"{self.path}: tensor {name} {cause}")

    def check_untaken(self) -> None:
        pass

    def take(self, name: str, shape: Shape, types: Sequence[str] = ()) -> Tensor:
        rng, width = np.random.default_rng([self.seed, zlib.crc32(name.encode())]), shape[-1]
        if _GAIN.search(name):
            tensor = Tensor.of(rng.uniform(0.8, 1.2, shape))
        elif name.endswith(".bias"):
            tensor = Tensor.of(rng.normal(0, 0.1, shape))
        elif len(shape) == 1 or width <= _TAPS:  # the vectors are mostly logarithms of decay rates
            tensor = Tensor.of(rng.normal(-1 if len(shape) == 1 else 0, 0.5, shape))
        elif width % self.block:
            raise ValueError(f"{self.format} needs rows that {self.block} divides, got {width}")
        else:
            scale = 1 / (self.spread * math.sqrt(width))
            tensor = self._windows(shape, scale, int(rng.integers(_STARTS)))
        self.taken[name] = tensor
        return tensor

    def _run(self, count: int, scale: float) -> list[np.ndarray]:
        """The arrays of `count` blocks. The scales have random signs, so that the mean is 0."""
        rng = np.random.default_rng([self.seed, count])
        if self.format in FLOATS:
            values = rng.standard_normal((count, 1), np.float32) * scale
            return [values.astype(_dtypes.to_numpy(FLOATS[self.format]))]
        scales = rng.choice([-scale, scale], (count, 1)).astype(np.float16)
        if self.mlx:
            bits = int(self.format[3:])
            words = rng.integers(0, 2**32, (count, _MLX_GROUP * bits // 32), np.uint32)
            return [words, scales, scales * np.float16(0.5 - 2 ** (bits - 1))]
        blocks = rng.integers(0, 256, (count, GGUF_TYPES[self.format].nbytes), np.uint8)
        if self.format == "MXFP4":  # whose scale is a power of two, and whose codes have signs
            blocks[:, 0] = 128 + round(math.log2(scale))
            return [blocks]
        for at, multiple in _SCALES.get(self.format, {0: 1}).items():
            blocks[:, at : at + 2] = (scales * np.float16(multiple)).view(np.uint8)
        return [blocks]

    def _windows(self, shape: Shape, scale: float, start: int) -> Tensor:
        rows, blocks = math.prod(shape[:-1]), shape[-1] // self.block

        def read(part: slice) -> list[np.ndarray]:
            count = len(range(shape[0])[part])
            arrays = []
            for run in self.runs(rows + blocks + _STARTS if count else 1, scale):
                step = run.shape[1]
                if not count:
                    arrays.append(np.empty((0, *shape[1:-1], blocks * step), run.dtype))
                    continue
                windows = np.lib.stride_tricks.sliding_window_view(run.ravel(), blocks * step)
                arrays.append(windows[start * step :: step][:rows].reshape(*shape[:-1], -1)[part])
            return arrays

        return Tensor(shape, self.format, read, lambda chosen: read(ALL)[0][chosen])
