"""Forward passes of the network and its drafter, and the prefill that packs prompts into one."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import numpy as np

from metalrt import Batch, Buffer, Graph
from metalrt.models._context import Context, Segment, State
from metalrt.models._decoding.caches import Caches
from metalrt.models._decoding.work import STEPPED, Copy, Move, Piece
from metalrt.models._drafters.protocol import DeviceDrafter
from metalrt.models._network import Network

_Method = Literal["auto", "chunked"]
_REPLAYED = STEPPED + 1  # a feed, and a generated token that comes before it
_PADDED_REPLAY = 80  # on a GPU, which takes these in less time than Python needs to queue them
_HEADER = 4  # a slot, a position, whether it is fresh, and a length
_READ_ROWS = 128  # of logits at a time, for a caller that wants those of many tokens


def _parts(pieces: Sequence[Piece], size: int) -> list[tuple[list[int], int, list[int]]]:
    """For `Passes.supply`. The last has the padding that brings the pass to `size` tokens."""
    parts = [(p.request.tokens, p.start, p.request.tokens[p.start : p.stop]) for p in pieces]
    parts[-1][2].extend([-1] * (size - sum(len(new) for _, _, new in parts)))
    return parts


class Passes:
    """Fills the caches of both models, from prompts or in a round."""

    def __init__(
        self, network: Network, drafter: DeviceDrafter | None, caches: Caches, rows: int
    ) -> None:
        self.network, self.drafter, self.caches = network, drafter, caches
        self._inputs = self.empty(_HEADER + _PADDED_REPLAY, dtype="int32")
        self._logits = self.empty(rows, network.vocabulary)
        self._graphs: dict[tuple[int, _Method], tuple[Graph, Buffer]] = {}
        if source := network.host_input:  # all graphs read it from the start of one array
            shape = max(rows, _PADDED_REPLAY), source.width
            self._from_host = network.device.zeros(shape, storage="local")

    def empty(self, *shape: int, dtype: str = "float32") -> Buffer:
        return self.network.device.empty(shape, dtype, storage="local")

    def context(
        self,
        start_pos: Buffer,
        batch: Batch,
        method: _Method = "auto",
        commits: list[Callable[[Batch], object]] | None = None,
    ) -> Context:
        arrays, tables = self.caches.arrays, self.caches.tables
        return Context(arrays, tables, start_pos, batch, method, _commits=commits)

    def supply(self, parts: Iterable[tuple[list[int], int, list[int]]]) -> Buffer | None:
        """Makes the network's host input for the next pass, if it has one, as [1, tokens, width].

        Each part is a sequence's tokens, a position in them, and what the pass has from there on.
        """
        if (source := self.network.host_input) is None:
            return None
        history, windows = source.history, []
        for tokens, start, new in parts:
            text = [-1] * (history - start) + tokens[max(start - history, 0) : start] + new
            windows += [text[i : i + history + 1] for i in range(len(new))]
        fits = len(windows) <= len(self._from_host)
        array = self._from_host[: len(windows)] if fits else self.empty(len(windows), source.width)
        array.copy_from(source(np.array(windows)))
        return array[None]

    def forward(self, tokens: Buffer, ctx: Context) -> Buffer:
        """The network's pass over tokens [B, T], which the drafter observes."""
        if self.network.host_input and ctx.from_host is None:
            supplied = self._from_host[: tokens.size].reshape(*tokens.shape, -1)
            ctx = dataclasses.replace(ctx, from_host=supplied)
        if self.drafter is None:
            return self.network.forward(tokens, ctx)
        layers = self.drafter.target_layers
        features = self.empty(*tokens.shape, len(layers), self.network.width)

        def tap(layer: int, x: Buffer) -> None:
            for index in (i for i, wanted in enumerate(layers) if wanted == layer):
                features[:, :, index].copy_from(x)

        x = self.network.forward(tokens, dataclasses.replace(ctx, tap=tap))
        self.drafter.observe(tokens, features.reshape(*tokens.shape, -1), ctx)
        return x

    def logits(self, x: Buffer) -> Buffer:
        """For x [rows, D]. All graphs share one array of logits, so use them before the next."""
        fits = len(x) <= len(self._logits)
        return self.network.logits(x, self._logits[: len(x)] if fits else None)

    def last_logits(self, slots: Sequence[int]) -> Buffer:
        """[slots, vocabulary], after the last token of each slot's prompt."""
        hidden = self.caches.hidden
        if list(slots) == list(range(slots[0], slots[0] + len(slots))):
            return self.logits(hidden[slots[0] : slots[0] + len(slots)])
        rows = self.empty(len(slots), self.network.width)
        for index, slot in enumerate(slots):
            rows[index].copy_from(hidden[slot])
        return self.logits(rows)

    def prefill(self, pieces: Sequence[Piece], method: _Method) -> None:
        """Computes some pieces in one pass, and hands its results to the runs that read them."""
        for piece in pieces:
            run = piece.request.run
            if run.reader and run.wanted < piece.start:
                run.reader(run.wanted, self.caches.hidden[piece.request.slot, None])
        pieces = [piece for piece in pieces if piece.stop > piece.start]
        if not pieces:
            return
        count, offset = sum(piece.stop - piece.start for piece in pieces), 0
        longest = _REPLAYED if self.network.device.kind == "cpu" else _PADDED_REPLAY
        if len(pieces) == 1 and count <= longest and not pieces[0].saves:
            x = self._replay(pieces[0], self._padded(count), method)
        else:
            x = self._packed(pieces, self._padded(count), method)
        for request, start, stop, saves, _, _ in pieces:
            rows, offset = x[offset : offset + stop - start], offset + stop - start
            self.caches.hidden[request.slot].copy_from(rows[-1])
            for save in saves:
                copy = Copy(Move.SAVE, request.slot, save.row, save.position)
                self.caches.copy(copy, states=False)
            if reader := request.run.reader:
                for at in range(max(request.run.wanted, start), stop, _READ_ROWS):
                    reader(at, rows[at - start :][:_READ_ROWS])

    def _padded(self, count: int) -> int:
        """A new length costs milliseconds of planning, and a GPU works in tiles of rows anyway."""
        if count <= _REPLAYED or self.network.device.kind == "cpu":
            return count
        step = 8 if count <= 64 else 16 if count <= 256 else 64
        return -(-count // step) * step

    def _replay(self, piece: Piece, size: int, method: _Method) -> Buffer:
        """As `_packed`, for a short pass, which runs as a graph."""
        inputs, start, count = self._inputs, piece.start, piece.stop - piece.start
        parts = _parts([piece], size)
        words = [piece.request.slot, start, not start, count, *parts[0][2]]
        inputs[: len(words)].copy_from(np.array(words, np.int32))
        if (key := (size, method)) not in self._graphs:
            lengths = inputs[3:4] if size > _REPLAYED else None
            batch = Batch(slots=inputs[0:1], fresh=inputs[2:3], lengths=lengths)
            ctx = self.context(inputs[1:2], batch, method)
            tokens = inputs[None, _HEADER : _HEADER + size]
            self._graphs[key] = self.network.device._record(lambda: self.forward(tokens, ctx)[0])
        graph, x = self._graphs[key]
        self.supply(parts)
        graph.replay()
        return x

    def _packed(self, pieces: Sequence[Piece], size: int, method: _Method) -> Buffer:
        """The residual stream [size, D] of the pieces' tokens in turn, and then of padding."""
        parts = _parts(pieces, size)
        tokens = list(itertools.chain.from_iterable(new for _, _, new in parts))
        start_pos, batch = self._batch([(p.request.slot, p.start, p.stop) for p in pieces], size)
        ctx = dataclasses.replace(
            self.context(start_pos, batch, method),
            from_host=self.supply(parts),
            _segments=self._segments(pieces, size),
            _ends=self._ends(pieces, method),
        )
        forward = functools.partial(self.forward, self._upload(tokens)[None], ctx)
        # Passes of about the same length through networks of one size take the same kernels.
        form = self.network.nbytes, bool(self.drafter), len(tokens).bit_length(), len(pieces) > 1
        self.network.device._compile_ahead(form, forward)
        return forward()[0]

    def _ends(self, pieces: Sequence[Piece], method: _Method) -> tuple[list[int], Context] | None:
        """Where each piece's last token lies, and their context, if no other output is read."""
        runs = [(piece.request.run, piece.stop) for piece in pieces]
        if self.drafter or any(run.reader and run.wanted < stop - 1 for run, stop in runs):
            return None
        last = self._batch([(p.request.slot, p.stop - 1, p.stop) for p in pieces], len(pieces))
        ends = itertools.accumulate(piece.stop - piece.start for piece in pieces)
        return [end - 1 for end in ends], self.context(*last, method)

    def _upload(self, numbers: list[int]) -> Buffer:
        return self.network.device.array(np.array(numbers, np.int32), storage="local")

    def _batch(self, parts: Sequence[tuple[int, int, int]], size: int) -> tuple[Buffer, Batch]:
        """The positions and the batch of some (slot, start, stop), packed into `size` tokens."""
        slots, starts, _ = zip(*parts, strict=True)
        lengths, count = [stop - start for _, start, stop in parts], len(parts)
        offsets = itertools.accumulate(lengths, initial=0)
        words = self._upload([*starts, *slots, *(not start for start in starts), *offsets])
        return words[:count], Batch(
            slots=words[count : 2 * count],
            fresh=words[2 * count : 3 * count],
            offsets=words[3 * count :] if count > 1 else None,
            lengths=words[-1:] if count == 1 and lengths[0] < size else None,
            # A power of two, so that batches of similar lengths share a plan.
            max_tokens=1 << (max(lengths) - 1).bit_length() if count > 1 else None,
        )

    def _segments(self, pieces: Sequence[Piece], size: int) -> list[Segment]:
        """Cuts a pass's recurrences wherever a snapshot is to be taken. The products stay whole."""
        has_states = any(isinstance(cache, State) for cache in self.caches.arrays)
        if not any(piece.saves for piece in pieces) or not has_states:
            return []
        stretches: list[list[tuple[int, int, int]]] = [[]]
        savers: list[Callable[[State], None] | None] = []
        for request, start, stop, saves, _, _ in pieces:
            for snapshot in saves:
                stretches[-1].append((request.slot, start, start := snapshot.position))
                stretches.append([])
                savers.append(functools.partial(self._save, request.slot, snapshot.row))
            if start < stop:
                stretches[-1].append((request.slot, start, stop))
        stretches = list(filter(None, stretches))
        lengths = (sum(stop - start for _, start, stop in parts) for parts in stretches[:-1])
        edges = itertools.pairwise([*itertools.accumulate(lengths, initial=0), size])
        return [
            Segment(slice(first, end), self._batch(parts, end - first)[1], save)
            for (first, end), parts, save in zip(edges, stretches, [*savers, None], strict=False)
        ]

    def _save(self, slot: int, row: int, state: State) -> None:
        self.caches.saved[state][row].copy_from(self.caches.arrays[state][slot])
