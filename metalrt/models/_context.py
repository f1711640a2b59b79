"""How a layer declares its caches, and reaches them during a forward pass.

A layer never allocates a cache, and never sees a page table or a commit. So whatever the decoder
can do with sequences (batches, forks, drafts, the prefix cache) works for any layer.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack

from metalrt import Batch, Buffer, Device, ops
from metalrt._types import constructor_shows
from metalrt.ops._attention.block_keys import block_keys

PAGE = 64  # tokens


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


@dataclasses.dataclass(frozen=True, eq=False)
class Paged:
    """A cache with an entry for each token, such as a layer's keys. It starts uninitialised.

    Attributes:
        shape: That of one token's entry.
        window: Entries this many positions back are never read again, and so are not kept.
    """

    shape: tuple[int, ...]
    dtype: str
    window: int | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A cache of fixed size for each sequence, such as a recurrent state. It starts as zeros."""

    shape: tuple[int, ...]
    dtype: str = "float32"


Cache = Paged | State


class AttentionOptions(TypedDict, total=False):
    """The keywords of `ops.attention` that are a layer's to choose."""

    rope: ops.Rope | None
    scale: float | None
    causal: bool
    window: int | None
    first_key: int
    gate: Buffer | None
    sinks: Buffer | None
    blocks: Buffer | None
    block_size: int
    outputs: bool


class Segment(NamedTuple):
    """A stretch of a packed pass, after which some recurrent states are saved as snapshots.

    Attributes:
        batch: The sequences in it, with offsets from the stretch's start.
        save: Is then called for each of the layer's states.
    """

    tokens: slice
    batch: Batch
    save: Callable[[State], None] | None


@constructor_shows()
@dataclasses.dataclass(frozen=True)
class Context:
    """What one forward pass over tokens [B, T] needs besides them.

    Attributes:
        method: For attention. With "chunked", a prompt is to get the same bits on the CPU wherever
            it is cut into passes, for which the delta rule must be "recurrent".
        tap: If set, the network calls it with each layer's number and the residual after it.
        from_host: [B, T, width], for a network that has a `host_input`.
    """

    _arrays: Mapping[Cache, Buffer]
    _tables: Mapping[int | None, Buffer]  # a page table for each window
    _start_pos: Buffer
    _batch: Batch
    method: Literal["auto", "chunked"] = "auto"
    tap: Callable[[int, Buffer], None] | None = None
    from_host: Buffer | None = None
    # Under drafts the batch keeps no token, and these advance the states once the verdict is known.
    _commits: list[Callable[[Batch], object]] | None = None
    _segments: Sequence[Segment] = ()
    # Set if only each sequence's last output is read: those tokens, and a pass over them alone.
    _ends: tuple[Sequence[int], "Context"] | None = None

    def attend(
        self,
        q: Buffer,
        k: Buffer | None,
        v: Buffer | None,
        keys: Paged,
        values: Paged,
        **options: Unpack[AttentionOptions],
    ) -> Buffer:
        """`ops.attention` over these caches. The window is by default theirs.

        With None for k and v, it reads what an earlier layer has stored in them.
        """
        options.setdefault("window", keys.window)
        return ops.attention(
            q,
            k,
            v,
            self._arrays[keys],
            self._arrays[values],
            self._start_pos,
            page_table=self._tables[keys.window],
            batch=self._batch,
            method=self.method,
            **options,
        )

    def select(self, q: Buffer, keys: Paged, weights: Buffer, *, k: int, ratio: int = 1) -> Buffer:
        """`ops.indexer_topk` over a cache in which each `ratio` tokens' entries make one key."""
        pages = self._arrays[keys]
        return ops.indexer_topk(
            q,
            pages.reshape(pages.shape[0], PAGE // ratio, -1),
            weights,
            k=k,
            start_pos=self._start_pos,
            ratio=ratio,
            page_table=self._tables[keys.window],
            batch=self._batch,
        )

    def _block_keys(self, q: Buffer, k: Buffer, keys: Paged, rope: ops.Rope, ratio: int) -> Buffer:
        """Stores the keys of the blocks that these tokens finish, and gives q for `select`."""
        pages = self._arrays[keys].reshape(-1, PAGE // ratio, *k.shape[2:])
        start_pos, table = self._start_pos, self._tables[keys.window]
        return block_keys(q, k, pages, start_pos, table, rope=rope, ratio=ratio, batch=self._batch)

    def _onwards(self, count: int) -> list["Context"]:
        """For that many passes of one token each, starting with this one."""
        if count == 1:
            return [self]
        steps = self._start_pos.device.array(
            [[i] for i in range(1, count)], "float32", storage="local"
        )
        later = ops.add(self._start_pos.astype("float32"), steps).astype("int32")
        return [self, *(dataclasses.replace(self, _start_pos=later[i]) for i in range(count - 1))]

    def _finish(self, layers: Callable[..., Buffer], *inputs: Buffer) -> Buffer:
        """`layers(ctx, *inputs)` for last layers that store nothing, and so can skip unread tokens.

        `inputs` are [B, T, ...], and the result is like the first, whose memory it may take.
        """
        if self._ends is None:
            return layers(self, *inputs)
        (tokens, ctx), device = self._ends, inputs[0].device
        few = [device.empty((1, len(tokens), *x.shape[2:]), storage="local") for x in inputs]
        for (part, x), (row, token) in itertools.product(
            zip(few, inputs, strict=True), enumerate(tokens)
        ):
            part[:, row].copy_from(x[:, token])
        y = layers(ctx, *few)
        for row, token in enumerate(tokens):
            inputs[0][:, token].copy_from(y[:, row])
        return inputs[0]

    def recur(
        self, op: Callable[..., Buffer], inputs: Sequence[Buffer], states: Sequence[State]
    ) -> Buffer:
        """Runs a recurrence, as `op(*inputs, *states, batch=..., outputs=..., out=...)`.

        `inputs` are [B, T, ...], and the result is like the first. `op` gets each state as
        [slots, ...]. It may be called more than once, on parts of the tokens or without outputs.
        """
        arrays = [self._arrays[state] for state in states]
        if self._commits is not None:
            self._commits.append(lambda kept: op(*inputs, *arrays, batch=kept, outputs=False))
        y = inputs[0].device.empty(inputs[0].shape, inputs[0].dtype, storage="local")
        if not self._segments:
            op(*inputs, *arrays, batch=self._batch, outputs=True, out=y)
        for tokens, batch, save in self._segments:
            parts = (x[:, tokens] for x in inputs)
            op(*parts, *arrays, batch=batch, outputs=True, out=y[:, tokens])
            if save:
                for state in states:
                    save(state)
        return y


class BareCaches:
    """Caches for a few sequences without a decoder, for looking inside a forward pass."""

    def __init__(
        self, device: Device, caches: Sequence[Cache], length: int, sequences: int = 1
    ) -> None:
        self._device, each = device, pages_for(length)
        self.arrays = {
            cache: device.zeros(
                ((sequences * each, PAGE) if isinstance(cache, Paged) else (sequences,))
                + cache.shape,
                cache.dtype,
                storage="local",
            )
            for cache in caches
        }
        table = self.ints([list(range(i * each, (i + 1) * each)) for i in range(sequences)])
        self._tables = {cache.window: table for cache in caches if isinstance(cache, Paged)}

    def ints(self, numbers: list[int] | list[list[int]]) -> Buffer:
        return self._device.array(numbers, "int32", storage="local")

    def at(self, *positions: int, tap: Callable[[int, Buffer], None] | None = None) -> Context:
        """For a pass in which each sequence starts at its position."""
        batch = Batch(slots=self.ints(list(range(len(positions)))))
        return Context(self.arrays, self._tables, self.ints(list(positions)), batch, tap=tap)
