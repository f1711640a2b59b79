"""How a builder asks for a checkpoint's tensors."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from metalrt import AllocationError, Buffer, Device, ops
from metalrt._device import open_device
from metalrt._types import constructor_shows
from metalrt.models._checkpoints.packing import Matrix, pack
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.tensors import ALL, FLOATS, Container, Shape, Tensor
from metalrt.ops._linear.layout import BLOCK


class Counted(Protocol):
    nbytes: int
    token_bytes: int


T = TypeVar("T", bound=Counted)
Rounding = Literal["usual", "fine", "none"]


@dataclasses.dataclass
class _Run:
    """One call of a builder. Without `packed` it only checks and counts, and lists the matrices."""

    tensors: Container
    device: Device
    quantize: str | None
    packed: collections.deque[ops.Weight] | None = None
    matrices: list[Matrix] = dataclasses.field(default_factory=list)
    parts: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # of fused tensors
    nbytes: int = 0
    token_bytes: int = 0


@constructor_shows()
@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one module of a checkpoint. `weights / "layers" / 0` goes further down.

    Names are transformers', without "model." and, for the methods that take modules, without
    ".weight". A tensor that is missing or misshapen raises a ValueError that names it.

    Attributes:
        gain_offset: What `norm` adds to the stored weights.
    """

    _run: _Run
    _prefix: str = ""
    gain_offset: float = 0

    def __truediv__(self, module: str | int) -> "Weights":
        return dataclasses.replace(self, _prefix=f"{self._prefix}{module}.")

    def __contains__(self, name: str) -> bool:
        return self.shape(name) is not None

    @property
    def device(self) -> Device:
        return self._run.device

    @property
    def container(self) -> Literal["safetensors", "gguf", "random"]:
        return self._run.tensors.kind

    def with_gain_offset(self, offset: float) -> "Weights":
        """For the models whose norms multiply by 1 + weight."""
        return dataclasses.replace(self, gain_offset=offset)

    def shape(self, name: str) -> Shape | None:
        """A tensor's shape in its file, or None if it is absent, as all random ones are."""
        return self._run.tensors.shape(self._prefix + name)

    def error(self, name: str, cause: str) -> ValueError:
        """An error to raise, which names the tensor and its file."""
        return self._run.tensors.error(self._prefix + name, cause)

    def matrix(self, width: int, /, **rows: int) -> ops.Weight:
        """The matrices [rows, width] of one or more modules, joined for one product."""
        return self.pack(*(self.tensor(f"{name}.weight", n, width) for name, n in rows.items()))

    def biases(self, **rows: int) -> Buffer:
        """The biases of the modules that `matrix` joins."""
        return self.upload(np.concatenate([self.values(f"{x}.bias", n) for x, n in rows.items()]))

    def norm(self, module: str, *shape: int) -> Buffer:
        """The gain of an RMS norm."""
        return self.upload(self.values(f"{module}.weight", *shape) + np.float32(self.gain_offset))

    def array(self, name: str, *shape: int) -> Buffer:
        """A small tensor on the device, in float32 like the activations."""
        return self.upload(self.values(name, *shape))

    def values(self, name: str, *shape: int) -> np.ndarray:
        """A small tensor on the host, in float32. Writers differ in axes of 1, so those may."""
        stored = self.shape(name)
        alike = stored is not None and [n for n in stored if n != 1] == [n for n in shape if n != 1]
        values = self.tensor(name, *(stored or () if alike else shape)).floats()
        # The matrices are not checked, since that would take as long as loading them.
        if not np.isfinite(values).all():
            raise self.error(name, "is damaged: it holds NaN or infinity")
        return values.reshape(shape)

    def integers(self, name: str, count: int) -> list[int]:
        """A short vector of int64, which only safetensors hold."""
        tensor = self._run.tensors.take(self._prefix + name, (count,), ["I64"])
        return [int(value) for value in tensor.read(ALL)[0]]

    def upload(self, values: ArrayLike, dtype: str = "float32") -> Buffer:
        """Puts values on the device, and counts them among the weights."""
        run, array = self._run, np.asarray(values, dtype, order="C")
        run.nbytes += array.nbytes
        run.token_bytes += array.nbytes
        if run.packed is None:
            return open_device("cpu").wrap(array)
        return run.device.array(array, storage="local")

    def table(self, name: str, *shape: int) -> Buffer:
        """A large array of floats of which a token reads few rows, in its own dtype."""
        run, tensor = self._run, self.tensor(name, *shape)
        if tensor.format not in FLOATS:
            raise self.error(name, f"has type {tensor.format}; it must hold floats")
        (outline,) = tensor.outline
        run.nbytes += outline.nbytes
        if run.packed is None:
            return open_device("cpu").wrap(np.empty(shape, outline.dtype))
        return run.device.array(tensor.read(ALL)[0], storage="local")

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A tensor that stays in its file until it is read or packed."""
        name = self._prefix + name
        return self._run.parts.get(name) or self._run.tensors.take(name, shape)

    def split(self, module: str, shape: Shape, **rows: slice | np.ndarray) -> None:
        """If the checkpoint has this fused matrix, lets its rows stand for the modules named."""
        if f"{module}.weight" in self:
            whole = self.tensor(f"{module}.weight", *shape)
            for name, index in rows.items():
                self._run.parts[f"{self._prefix}{name}.weight"] = whole.rows(index)

    def pack(self, *tensors: Tensor, share: float = 1, rounding: Rounding = "usual") -> ops.Weight:
        """Joins the rows of matrices, or takes one stack of experts, for the products.

        Args:
            share: How much of it one token reads.
            rounding: Under `quantize`, "fine" keeps 8 bits, and "none" all of them.
        """
        run, quantize = self._run, None
        if run.quantize and (quantised := sorted({x.format for x in tensors} - FLOATS.keys())):
            found = ", ".join(quantised)
            raise ValueError(f"{run.tensors.path}: quantize needs float weights, got {found}")
        if run.quantize and rounding != "none" and tensors[0].shape[-1] % BLOCK == 0:
            quantize = "Q8_0" if rounding == "fine" else run.quantize
        if run.packed is None:
            run.matrices.append(Matrix(tensors, quantize))
            nothing = open_device("cpu").wrap(np.empty(0, np.uint8))
            weight = ops.Weight._of(nothing, run.matrices[-1].packing)
        else:
            weight = run.packed.popleft()
        run.nbytes += weight.nbytes
        run.token_bytes += round(weight.nbytes * share)
        return weight

    def cache_dtype(self, keys: Tensor) -> str:
        """float16, unless the matrix that makes the keys stays in float32."""
        return "float32" if keys.format == "F32" and not self._run.quantize else "float16"

    def later(
        self, build: Callable[["Weights"], T], beside: Callable[[Path], Container] | None = None
    ) -> Callable[[], T]:
        """Puts off a part that is seldom wanted. The files stay open while the result lives.

        If the part is in other files, `beside` opens those then, given the checkpoint's path.
        """
        own, device, quantize = self._run.tensors, self.device, self._run.quantize
        tensors: Callable[[], Container] = (
            functools.partial(beside, own.path) if beside else lambda: own
        )
        prefix, offset = self._prefix, self.gain_offset

        def here(weights: Weights) -> T:
            return build(Weights(weights._run, prefix, offset))

        return lambda: assemble(here, None, tensors(), device, quantize)


def check(
    build: Callable[[Weights], Counted],
    config: Settings | None,
    tensors: Container,
    device: Device,
    quantize: str | None = None,
) -> _Run:
    """Runs a builder with nothing allocated, and refuses what it did not read."""
    run = _Run(tensors, device, quantize)
    build(Weights(run))
    if config:
        config.check_unread()
    tensors.check_untaken()
    return run


def assemble(
    build: Callable[[Weights], T],
    config: Settings | None,
    tensors: Container,
    device: Device,
    quantize: str | None = None,
) -> T:
    """Checks a checkpoint and its packed size, packs it, and then runs the builder in earnest."""
    plan = check(build, config, tensors, device, quantize)
    if plan.nbytes > (free := device._free_bytes()):
        raise AllocationError(
            f"{tensors.path}: the weights take {plan.nbytes / 1e9:,.2f} GB, and {device.name} has "
            f"{free / 1e9:,.2f} GB free; use a smaller model, or fewer bits, as `quantize` gives"
            f"{device._memory_advice}"
        )
    run = _Run(tensors, device, quantize, collections.deque(pack(plan.matrices, device)))
    built = build(Weights(run))
    built.nbytes, built.token_bytes = run.nbytes, run.token_bytes
    return built
