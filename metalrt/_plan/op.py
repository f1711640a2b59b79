"""How an op is defined, and how a plan is made from the definition."""

import enum
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from metalrt._dtypes import FLOATS
from metalrt._plan.call import Call
from metalrt._plan.overlap import overlaps_itself
from metalrt._plan.plan import Plan, Target
from metalrt._plan.planner import Planner
from metalrt._plan.tensor import Tensor
from metalrt._shading.params import pack

INT32 = ("int32",)
FLOAT32 = ("float32",)


class Role(enum.Enum):
    INPUT = enum.auto()
    SMALL = enum.auto()  # an input that may also be a Python number or list
    STATE = enum.auto()  # never staged; written only if `Op.written` says so


class Argument(NamedTuple):
    name: str
    dtypes: tuple[str, ...] = FLOATS  # a list becomes the first of them
    role: Role = Role.INPUT
    optional: bool = False


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Definition(ABC):
    """Anything that can be planned. `Launcher(definition)` makes it callable, with a plan cache."""

    name: str
    arguments: tuple[Argument, ...]
    options: ClassVar[tuple[str, ...]] = ()  # None, bools, ints, floats and strings
    results: tuple[str, ...]

    @abstractmethod
    def check(self, call: Call) -> Sequence[Result | None]:
        """Refuses bad shapes and options, and describes the results. Dtypes have been checked."""

    def written(self, call: Call) -> Sequence[Tensor]:
        """The states that this call writes."""
        return ()

    @abstractmethod
    def add_dispatches(self, planner: Planner, call: Call) -> None:
        """Plans a checked call that has something to write."""


class Op(Definition):
    """An op with one kernel for the CPU and a plan for GPUs.

    `cpu_kernel` takes struct `params`, then a pointer for each argument and each result, in their
    order here.
    """

    cpu_kernel: ClassVar[str]
    params: ClassVar[str]

    @abstractmethod
    def bind(self, planner: Planner, call: Call) -> None:
        """For every device: stages layouts that the kernels lack, and sets the struct's fields.

        Misaligned and reversed arrays, states apart, have been staged already.
        """

    @abstractmethod
    def plan(self, planner: Planner, call: Call) -> None:
        """Adds the GPU's dispatches. Each byte of a result or state is written by just one."""

    def add_dispatches(self, planner: Planner, call: Call) -> None:
        fields = vars(call)
        stageable = [arg.name for arg in self.arguments if arg.role is not Role.STATE]
        for name in (*stageable, *self.results):
            tensor = fields[name]
            if tensor is not None and _needs_staging(tensor):
                fields[name] = planner.staged(tensor)
        self.bind(planner, call)
        if planner.target.kind == "cpu":
            names = (*(argument.name for argument in self.arguments), *self.results)
            bindings = tuple([planner.bind(fields[name]) for name in names])
            planner.call(self.cpu_kernel, pack(self.params, fields), bindings)
        else:
            self.plan(planner, call)
        planner.finish()


def _check_argument(argument: Argument, tensor: Tensor | None) -> None:
    name = argument.name
    if tensor is None:
        if not argument.optional:
            raise TypeError(f"{name} must be an array, got None")
    elif tensor.dtype not in argument.dtypes:
        raise TypeError(f"{name} must be {' or '.join(argument.dtypes)}, got {tensor.dtype}")
    elif argument.role is Role.STATE and tensor.size:
        if tensor.alignment < tensor.itemsize:
            raise ValueError(f"{name} must be aligned to its elements, since it is never copied")
        if tensor.ndim >= 2 and not (tensor.unit_stride(-1) or tensor.unit_stride(-2)):
            raise ValueError(
                f"{name} must have a unit stride in one of its last two axes, since it is never "
                f"copied, got byte strides {tensor.byte_strides}"
            )


def _resolve_result(name: str, slot: int, want: Result | None, out: Tensor | None) -> Tensor | None:
    if want is None:
        if out is not None:
            raise ValueError("out must be None for a call without outputs")
        return None
    if out is None:
        return Tensor.packed(name, slot, want.shape, want.dtype)
    if out.dtype != want.dtype:
        raise TypeError(f"{out.name} must be {want.dtype}, got {out.dtype}")
    if out.shape != want.shape:
        raise ValueError(f"{out.name} must have shape {list(want.shape)}, got {list(out.shape)}")
    return out


def _check_written(tensor: Tensor) -> None:
    if not tensor.writable:
        raise ValueError(f"{tensor.name} must be writable, got a read-only array")
    if overlaps_itself(tensor):
        raise ValueError(
            f"{tensor.name} must not overlap itself, got shape {list(tensor.shape)} "
            f"with byte strides {tensor.byte_strides}"
        )


def _needs_staging(tensor: Tensor) -> bool:
    return tensor.alignment < tensor.itemsize or min(tensor.byte_strides, default=0) < 0


def _build(
    op: Definition, target: Target, tensors: Sequence[Tensor | None], options: Sequence[object]
) -> Plan:
    call = Call()
    fields = vars(call)
    fields.update(zip(op.options, options, strict=True))
    for argument, tensor in zip(op.arguments, tensors, strict=False):
        _check_argument(argument, tensor)
        fields[argument.name] = tensor

    results = []
    wanted = zip(op.results, op.check(call), strict=True)
    for slot, (name, want) in enumerate(wanted, start=len(op.arguments)):
        fields[name] = _resolve_result(name, slot, want, tensors[slot])
        results.append(fields[name])
    written = [*op.written(call), *(result for result in results if result is not None)]
    for tensor in written:
        _check_written(tensor)

    slots = tuple(tensor.slot for tensor in written)
    planner = Planner(target, len(tensors), slots)
    if any(tensor.size for tensor in written):
        op.add_dispatches(planner, call)
    scratch = tuple(planner.scratch_arrays)
    return Plan(tuple(planner.dispatches), tuple(results), scratch, slots, tuple(call.bounds))


def make_plan(
    op: Definition, target: Target, tensors: Sequence[Tensor | None], options: Sequence[object]
) -> Plan:
    """Checks a call and plans it. `tensors` are the arguments, then what came as `out`."""
    try:
        return _build(op, target, tensors, options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{op.name}: {error}").with_traceback(error.__traceback__) from None
    except (struct.error, OverflowError) as error:
        raise ValueError(f"{op.name}: the arrays are too large for one call: {error}") from None
