"""How a benchmark is declared: one Case class, and a Row for each shape and its peers.

    test_topk = compare(Topk, Row("Top-16", {"k": 16}, cpu={"numpy": 2}, cuda={"torch": 8}))

Each row gives one test for `Topk.metalrt`, and one for each peer's method, in the same group.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from metalrt._cases import relative_error


@dataclasses.dataclass
class Timed:
    """A contender. `call` does the work without waiting for a GPU (MLX: returns the arrays).

    On a GPU, the `calls` that one `call` makes must be kept from overlapping, as by one `out`.
    `verify` is called first, once: it runs the work on the initial state, and asserts the result.
    """

    call: Callable[[], Any]
    verify: Callable[[], None]
    framework: str = "metalrt"  # whose queue runs it: "metalrt", "torch", "mlx", or "host"
    calls: int = 1  # how many of the row's calls `call` makes, say when it rotates over states
    capturable: bool = True  # on a GPU, whether its device time can be taken from a graph


class Case:
    """Inputs shared by the contenders. Each contender is a method that returns a Timed.

    A peer imports its package inside its method, so that a missing one is reported by name.
    """

    bytes = 0  # the least memory traffic of one call
    footprint = 0  # the memory that repeated calls go through, if not `bytes`
    flops = 0  # of one call
    matrix = False  # whether a GPU could do those on its 16-bit matrix units
    quantised = False  # whether a CPU could do them as products of bytes

    def __init__(self, dev):
        self.dev = dev
        self.rng = np.random.default_rng(0)

    def put(self, array):
        """On a discrete card, shared memory lies across the bus."""
        return self.dev.array(array, storage="private" if self.dev.kind == "cuda" else "shared")

    def torch_tensor(self, array):
        import torch

        tensor = torch.from_numpy(array.astype(np.float32) if _is_bfloat(array) else array.copy())
        tensor = tensor.to(torch.bfloat16) if _is_bfloat(array) else tensor
        return tensor.to({"metal": "mps"}.get(self.dev.kind, self.dev.kind))

    def mlx_array(self, array):
        import mlx.core as mx

        result = mx.array(array.astype(np.float32) if _is_bfloat(array) else array)
        result = result.astype(mx.bfloat16) if _is_bfloat(array) else result
        mx.eval(result)
        return result


def _is_bfloat(array):
    return array.dtype.name == "bfloat16"


def to_numpy(array):
    """A Buffer, or a torch or MLX array, on the host."""
    package = type(array).__module__.partition(".")[0]
    if package == "torch":
        return (array.float() if array.is_floating_point() else array).cpu().numpy()
    if package == "mlx" and "bfloat16" in str(array.dtype):
        import mlx.core as mx

        array = array.astype(mx.float32)
    return np.array(array)


def assert_close(result, expected, limit):
    error = relative_error(to_numpy(result), expected)
    assert error <= limit, f"relative error {error:.3g} is over {limit:g}"


@dataclasses.dataclass
class Row:
    """A shape, and for each kind of device that runs it, its peers.

    Peers map a method's name to the target for its time over ours, or to None. `{}` runs the row
    with no peer. On a GPU the ratio is of device times, unless `whole_call` is set.
    """

    name: str
    shape: dict[str, Any] = dataclasses.field(default_factory=dict)
    cpu: dict[str, float | None] | None = None
    cuda: dict[str, float | None] | None = None
    metal: dict[str, float | None] | None = None
    whole_call: bool = False
    # A peer that is not run: a word of the device's name, the peer, its seconds there, the target.
    stated: tuple[str, str, float, float] | None = None


@dataclasses.dataclass
class Entry:
    """One contender in one row."""

    case: type[Case]
    row: Row
    contender: str
    target: float | None = None


def compare(case, *rows):
    """A test function, which conftest.py runs for each row and contender of the chosen device."""

    def test(entry, measure):
        measure(entry)

    def entries(kind):
        for row in rows:
            if (peers := getattr(row, kind)) is not None:
                yield Entry(case, row, "metalrt")
                yield from (Entry(case, row, peer, target) for peer, target in peers.items())

    test.entries = entries
    return test
