"""Runs the network, and the drafter beside it, over tokens."""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np

from metalrt import Batch, Buffer, Graph
from metalrt.models._context import Context
from metalrt.models._decoding.slots import Slot, Slots
from metalrt.models._drafters import Drafter
from metalrt.models._network import Network

# Up to this many rows, a product on the CPU gives each the bits that it gets alone.
WINDOW = 16
_REPLAYED = WINDOW + 1  # a feed, and a generated token that comes before it
_CHUNKS = {"cpu": 256, "metal": 512, "cuda": 512}
_HEADER = 4  # a slot, a position, whether it is fresh, and a word for alignment


class Passes:
    """Fills the caches of both models, from a prompt or in a round."""

    def __init__(self, network: Network, drafter: Drafter | None, slots: Slots) -> None:
        self.network, self.drafter, self.slots = network, drafter, slots
        self.chunk = _CHUNKS[network.device.kind]
        self._inputs = self.empty(_HEADER + self.chunk, dtype="int32")
        self._logits = self.empty(_REPLAYED, network.vocabulary)
        self._graphs: dict[tuple[int, int], tuple[Graph, tuple[Buffer, Buffer | None]]] = {}

    def empty(self, *shape: int, dtype: str = "float32") -> Buffer:
        dev = self.network.device
        return dev.empty(shape, dtype, storage="local")

    def drafting(self, start_pos: Buffer, batch: Batch) -> Context:
        tables = collections.defaultdict[int | None, Buffer](lambda: self.slots.table)
        return Context(self.slots.arrays, tables, start_pos, batch)

    def forward(
        self,
        tokens: Buffer,
        start_pos: Buffer,
        batch: Batch,
        commits: list[Callable[[Batch], object]] | None = None,
    ) -> Buffer:
        """The network's pass over tokens [B, T], whose features the drafter takes in."""
        step = dataclasses.replace(self.drafting(start_pos, batch), _commits=commits)
        if self.drafter is None:
            return self.network.forward(tokens, step)
        layers = self.drafter.target_layers
        features = self.empty(*tokens.shape, len(layers), self.network.width)

        def tap(layer: int, x: Buffer) -> None:
            for index in (i for i, wanted in enumerate(layers) if wanted == layer):
                features[:, :, index].copy_from(x)

        x = self.network.forward(tokens, dataclasses.replace(step, tap=tap))
        self.drafter.absorb(features.reshape(*tokens.shape, -1), self.drafting(start_pos, batch))
        return x

    def logits(self, x: Buffer) -> Buffer:
        """For x [rows, D]. Graphs share the memory of a few rows, so use them before the next."""
        return self.network.logits(x, self._logits[: len(x)] if len(x) <= _REPLAYED else None)

    def prefill(self, slot: Slot, logits_from: int | None = None) -> Buffer | None:
        """Caches a slot's next chunk, and gives the logits of its tokens from a position on."""
        tokens = slot.tokens[slot.cached : slot.cached + self.chunk]
        count = len(tokens)
        skipped = count if logits_from is None else min(max(logits_from - slot.cached, 0), count)
        inputs = [slot.index, slot.cached, not slot.cached, 0, *tokens]
        self._inputs[: len(inputs)].copy_from(np.array(inputs, np.int32))
        if count > _REPLAYED:
            last, logits = self._chunk(count, skipped)
        else:
            if (count, skipped) not in self._graphs:
                with self.network.device.capture() as graph:
                    results = self._chunk(count, skipped)
                self._graphs[count, skipped] = graph, results
            graph, (last, logits) = self._graphs[count, skipped]
            graph.replay()
        self.slots.hidden[slot.index].copy_from(last)
        slot.cached += count
        return logits

    def _chunk(self, count: int, skipped: int) -> tuple[Buffer, Buffer | None]:
        inputs = self._inputs
        batch = Batch(slots=inputs[0:1], fresh=inputs[2:3])
        x = self.forward(inputs[None, _HEADER : _HEADER + count], inputs[1:2], batch)[0]
        return x[-1], self.logits(x[skipped:]) if skipped < count else None

    def last_logits(self, slot: Slot) -> Buffer:
        """[1, vocabulary], for a slot whose tokens are all cached."""
        return self.logits(self.slots.hidden[slot.index : slot.index + 1])
