"""A matmul with what it fuses: a norm before it, and a bias and a residual after it."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

import numpy as np

from metalrt import Buffer, ops, reference

F = TypeVar("F", bound=Callable[..., object])


def on(x: object, op: F) -> F:
    """The op for a Buffer, and its float64 reference for a NumPy array.

    So `metalrt demo` can check a layer against the same layer in float64.
    """
    return cast(F, getattr(reference, op.__name__)) if isinstance(x, np.ndarray) else op


@dataclasses.dataclass(frozen=True)
class Linear:
    """residual + weight · norm(x) + bias, as one `ops.linear`."""

    weight: ops.Weight
    bias: Buffer | None = None
    norm: Buffer | None = None
    eps: float = 1e-6

    def __call__(
        self, x: Buffer, residual: Buffer | None = None, *, out: Buffer | None = None
    ) -> Buffer:
        return on(x, ops.linear)(
            x, self.weight, bias=self.bias, residual=residual, norm=self.norm, eps=self.eps, out=out
        )
