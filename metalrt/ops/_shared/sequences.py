"""What the ops that carry a state through sequences of tokens share."""

from collections.abc import Mapping
from typing import Any, NoReturn

from metalrt._batch import FIELDS, Batch
from metalrt._plan.call import Call
from metalrt._plan.op import INT32, Argument, Role
from metalrt._plan.tensor import Tensor

BATCH_ARGUMENTS = tuple(Argument(name, INT32, Role.SMALL, optional=True) for name in FIELDS)
WHOLE_ROWS = Batch()
# Kernels count tokens, channels and sequences in int32, and step past the end by up to a tile.
MAX_AXIS = 2**30
NEVER = 2**31 - 1  # as `chunked_from`


def refuse_type(op: str, name: str, expected: str, got: object) -> NoReturn:
    raise TypeError(f"{op}: {name} must be {expected}, got {type(got).__name__}")


def check_batch(call: Call, main: str, pool: Tensor | None) -> None:
    """Checks the batch against argument `main` [B, T, ...] and a state; sets the BatchParams."""
    shape = getattr(call, main).shape
    if max(shape) > MAX_AXIS:
        call.refuse(main, f"have no axis longer than {MAX_AXIS}", list(shape))
    sequences, tokens = shape[:2]
    if call.offsets is not None:
        if call.offsets.ndim != 1 or not call.offsets.size:
            call.refuse("offsets", "have shape [n + 1]", list(call.offsets.shape))
        if sequences != 1:
            call.refuse(main, "have B = 1 when the batch has offsets", list(shape))
        sequences = call.offsets.size - 1
    for name in FIELDS[1:]:
        call.match(name, sequences)

    max_tokens = tokens if call.max_tokens is None else min(call.max_tokens, tokens)
    if max_tokens < tokens and call.offsets is None and call.lengths is None:
        call.refuse("max_tokens", f"be at least T = {tokens}, as rows are whole", max_tokens)
    slots = NEVER if pool is None else min(pool.shape[0], NEVER)
    if pool is not None and call.slots is None and slots < sequences:
        call.refuse(pool.name, f"have a slot for each of {sequences} sequences", slots)
    call.bound("offsets", 0, tokens, f"be in 0..{tokens}, the number of tokens")
    call.bound("lengths", 0, max_tokens)
    call.bound("keep", 0, max_tokens)
    call.bound("slots", -1, slots - 1, f"be -1 or below {slots}, the number of state slots")
    call.batch = {
        "sequences": sequences,
        "tokens": tokens,
        "max_tokens": max_tokens,
        "pool": slots,
        "all_fresh": False,
    }


def bind_batch(call: Call) -> None:
    if call.offsets is not None and not call.batch["sequences"]:
        # No sequence covers the tokens, so one of padding zeroes them.
        vars(call).update(dict.fromkeys(FIELDS))
        call.batch.update(sequences=1, pool=0)
    for name in FIELDS:
        tensor = getattr(call, name)
        call.batch[f"{name}_step"] = -1 if tensor is None else tensor.strides[0]


def is_uniform(fields: Mapping[str, Any]) -> bool:
    """Whether the plan knows that every sequence is live and has all T tokens of its row."""
    ragged = any(fields[name] is not None for name in ("offsets", "lengths", "slots"))
    return not ragged and fields["batch"]["pool"] > 0


def check_state_out(call: Call, name: str) -> None:
    """Checks that `<name>_out` is like state `name`, if both were given."""
    state, target = getattr(call, name), getattr(call, f"{name}_out")
    if state is not None and target is not None:
        call.match(f"{name}_out", *state.shape)
        if target.dtype != state.dtype:
            raise TypeError(f"{name}_out must be {state.dtype}, as {name} is, got {target.dtype}")


def written_state(call: Call, name: str) -> Any:
    """The Tensor that receives state `name`, or None if there is no such state."""
    target = getattr(call, f"{name}_out")
    return getattr(call, name) if target is None else target


def bind_state(call: Call, name: str) -> bool:
    """Gives a state its output pointer, and says whether it is updated in place."""
    in_place = getattr(call, f"{name}_out") is None
    setattr(call, f"{name}_out", written_state(call, name))
    return in_place
