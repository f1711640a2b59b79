"""A plan is plain data, so that any launcher can run it."""

from typing import NamedTuple

from metalrt._plan.layout import Layout
from metalrt._shading.kernels import Kernel


class Target(NamedTuple):
    """What a planner may know about the device: enough to choose kernels and tile sizes."""

    kind: str  # "metal", "cuda" or "cpu"
    cores: int  # GPU cores or multiprocessors; an estimate on Metal, which does not report them
    has_matrix: bool

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def tensor_cores(self) -> bool:
        """Its matrix units keep 16-bit factors packed, and take six products for a float32 one."""
        return self.kind == "cuda" and self.has_matrix

    @property
    def many_registers(self) -> bool:
        """Whether a thread has 255 registers, as on NVIDIA's GPUs, or only 128, as on Apple's."""
        return self.kind == "cuda"


class Binding(NamedTuple):
    """One pointer of a dispatch. Positions are bytes from the first element of array `slot`."""

    slot: int
    offset: int
    low: int
    high: int
    written: bool


class Dispatch(NamedTuple):
    kernel: Kernel
    params: bytes
    groups: tuple[int, int, int]
    bindings: tuple[Binding | None, ...]  # None: the kernel will not touch this pointer


class Bound(NamedTuple):
    """The range, ends included, for an argument's values when they come as a number or a list."""

    slot: int
    low: float
    high: float
    rule: str  # as in "slots must be in 0..7"


class Plan(NamedTuple):
    """Slots count the op's arguments, then its results, then the scratch arrays."""

    dispatches: tuple[Dispatch, ...]
    results: tuple[Layout | None, ...]
    scratch: tuple[Layout, ...]
    written: tuple[int, ...]  # the arguments and results that the op writes
    bounds: tuple[Bound, ...]
    in_place: tuple[tuple[int, int], ...] = ()  # a result, and an argument that may be the same
