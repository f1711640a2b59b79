"""A checkpoint of random weights, for timing a model's shape with nothing to download."""

import functools
import math

import numpy as np

from metalrt import _dtypes
from metalrt.models._checkpoints.config import Config
from metalrt.models._checkpoints.shapes import Shape, shapes
from metalrt.models._checkpoints.tensors import FLOATS, Checkpoint, Tensor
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


def random_checkpoint(config: Config, format: str, seed: int) -> Checkpoint:
    if format not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    rng = np.random.default_rng(seed)
    matrices = _Matrices(format, rng)
    tensors = {}
    for name, shape in shapes(config).items():
        if name.endswith("norm.weight"):
            tensors[name] = Tensor.of(rng.uniform(0.8, 1.2, shape))
        elif len(shape) == 1 or name.endswith("conv1d.weight"):
            tensors[name] = Tensor.of(rng.normal(-1 if len(shape) == 1 else 0, 0.5, shape))
        else:
            tensors[name] = matrices.draw(shape)
    return Checkpoint(config, tensors, frozenset(), {})


class _Matrices:
    """Drawing billions of weights would take minutes, so each row is a window on one run of blocks,
    a block further on than the row before. A product keeps the size of its input.
    """

    def __init__(self, format: str, rng: np.random.Generator) -> None:
        self.format, self.rng = format, rng
        self.mlx = format.startswith("MLX")
        self.block = _MLX_GROUP if self.mlx else GGUF_TYPES[format].weights
        self.runs = functools.cache(self._run)
        self.spread = float(self._windows((1024, 256), self._run(2048, 1.0), 0).floats().std())

    def _run(self, count: int, scale: float) -> list[np.ndarray]:
        """The arrays of `count` blocks. The scales have random signs, so that the mean is 0."""
        if self.format in FLOATS:
            values = self.rng.standard_normal((count, 1), np.float32) * scale
            return [values.astype(_dtypes.to_numpy(FLOATS[self.format]))]
        scales = self.rng.choice([-scale, scale], (count, 1)).astype(np.float16)
        if self.mlx:
            bits = int(self.format[3:])
            words = self.rng.integers(0, 2**32, (count, _MLX_GROUP * bits // 32), np.uint32)
            return [words, scales, scales * np.float16(0.5 - 2 ** (bits - 1))]
        blocks = self.rng.integers(0, 256, (count, GGUF_TYPES[self.format].nbytes), np.uint8)
        for at, multiple in _SCALES.get(self.format, {0: 1}).items():
            blocks[:, at : at + 2] = (scales * np.float16(multiple)).view(np.uint8)
        return [blocks]

    def _windows(self, shape: Shape, run: list[np.ndarray], start: int) -> Tensor:
        rows, blocks = math.prod(shape[:-1]), shape[-1] // self.block
        arrays = []
        for array in run:
            step = array.shape[1]
            windows = np.lib.stride_tricks.sliding_window_view(array.ravel(), blocks * step)
            arrays.append(windows[start * step :: step][:rows].reshape(*shape[:-1], -1))
        return Tensor(shape, self.format, sum(array.nbytes for array in arrays), lambda: arrays)

    def draw(self, shape: Shape) -> Tensor:
        width = shape[-1]
        if width % self.block:
            raise ValueError(f"{self.format} needs rows that {self.block} divides, got {width}")
        count = math.prod(shape[:-1]) + width // self.block + _STARTS
        run = self.runs(count, 1 / (self.spread * math.sqrt(width)))
        return self._windows(shape, run, int(self.rng.integers(_STARTS)))
