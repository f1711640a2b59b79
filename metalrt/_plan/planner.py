"""Collects the scratch, staging copies and dispatches of one call."""

from collections.abc import Iterable, Mapping
from typing import Any

from metalrt._dtypes import DTYPES
from metalrt._plan.copy import UNIT_TYPES, copy_params, span
from metalrt._plan.plan import Binding, Dispatch, Target
from metalrt._plan.tensor import Tensor
from metalrt._shading.kernels import Kernel, signatures
from metalrt._shading.params import pack

_MAX_GROUPS = (2**31 - 1, 65535, 65535)
_COPY_THREADS = 256


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def _binding(tensor: Tensor | None, written: bool) -> Binding | None:
    if tensor is None or 0 in tensor.shape:
        return None
    return Binding(tensor.slot, tensor.offset, *tensor.extent(), written)


def _template_argument(value: str | int) -> str:
    if isinstance(value, str):
        return DTYPES[value].shader_type if value in DTYPES else value
    return str(value).lower()


class Planner:
    def __init__(self, target: Target, slots: int, written: Iterable[int]) -> None:
        self.target = target
        self.dispatches: list[Dispatch] = []
        self.scratch_arrays: list[Tensor] = []
        self._first_scratch = slots
        self._written = set(written)
        self._copies_out: list[tuple[Tensor, Tensor]] = []

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        """An uninitialised array that lasts for the call.

        A dispatch that writes it must not rely on what it held: MLX gives each write a new array.
        """
        slot = self._first_scratch + len(self.scratch_arrays)
        self.scratch_arrays.append(Tensor.packed("scratch", slot, shape, dtype))
        return self.scratch_arrays[-1]

    def staged(self, tensor: Tensor) -> Tensor:
        """A contiguous, aligned stand-in: filled now for an input, copied out last for a result."""
        stand_in = self.scratch(tensor.shape, tensor.dtype)._replace(name=tensor.name)
        if tensor.slot in self._written:
            self._written.add(stand_in.slot)
            self._copies_out.append((stand_in, tensor))
        else:
            self.copy(tensor, stand_in)
        return stand_in

    def dense_rows(self, tensor: Tensor) -> Tensor:
        """The tensor, staged unless its last axis has unit stride."""
        return tensor if tensor.unit_stride(-1) else self.staged(tensor)

    def matrix(self, tensor: Tensor) -> Tensor:
        """The tensor as [rows, last axis], staged if its leading axes do not merge."""
        merged = tensor if tensor.ndim == 2 else tensor.merged(tensor.ndim - 1)
        return self.matrix(self.staged(tensor)) if merged is None else merged

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Copies between tensors of one shape and dtype."""
        if not source.size:
            return
        fields = copy_params(source, target)
        fields.update(source=span(source), target=span(target))
        if self.target.kind == "cpu":
            bindings = (_binding(fields["source"], False), _binding(fields["target"], True))
            self.call("strided_copy", pack("CopyParams", fields), bindings)
        else:
            groups = ceil_div(fields["count"], _COPY_THREADS)
            unit = UNIT_TYPES[fields["unit"]]
            self.dispatch("strided_copy", fields, groups, _COPY_THREADS, Unit=unit)

    def dispatch(
        self,
        name: str,
        fields: Mapping[str, Any],
        groups: int | tuple[int, ...],
        threads: int,
        **template: str | int,
    ) -> None:
        """Launches a KERNEL function, unless the grid is empty.

        `fields` supplies, by name, both its parameter struct and its pointers (a Tensor or None).
        A template argument is a dtype's name, a shader type, an int or a bool.
        """
        x, y, z = (*((groups,) if isinstance(groups, int) else groups), 1, 1)[:3]
        if 0 in (x, y, z):
            return
        if any(count > limit for count, limit in zip((x, y, z), _MAX_GROUPS, strict=True)):
            raise OverflowError(f"a grid of {(x, y, z)} is over the limit of {_MAX_GROUPS}")
        signature = signatures()[name]
        arguments = tuple(_template_argument(template[key]) for key in signature.template)
        bindings = tuple(_binding(fields[p.name], p.written) for p in signature.pointers)
        params = pack(signature.params, fields)
        self.dispatches.append(
            Dispatch(Kernel(name, arguments, threads), params, (x, y, z), bindings)
        )

    def call(self, name: str, params: bytes, bindings: tuple[Binding | None, ...]) -> None:
        """Runs a CPU kernel."""
        self.dispatches.append(Dispatch(Kernel(name), params, (1, 1, 1), bindings))

    def bind(self, tensor: Tensor | None) -> Binding | None:
        """A pointer for a CPU kernel, marked as written if the op writes the array."""
        return _binding(tensor, tensor is not None and tensor.slot in self._written)

    def finish(self) -> None:
        for stand_in, result in reversed(self._copies_out):
            self.copy(stand_in, result)
