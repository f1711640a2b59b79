"""The graphs of a round: plain, with drafts from the host, and with a drafter's own."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from metalrt import Batch, Buffer, Graph, ops
from metalrt.models._decoding.lanes import Controls, Lanes
from metalrt.models._decoding.passes import Passes
from metalrt.models._drafters.protocol import DeviceDrafter
from metalrt.ops._decoding import op as words

_STAGES = 3  # of a round: drafting, the forward pass, and choosing the tokens


def bucket(count: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, ..., so that a few graphs serve every count."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return -(-count // step) * step


def _depth(drafter: DeviceDrafter, rows: int) -> int:
    """How many tokens it drafts for a round of that many rows."""
    return (rows if drafter.stepwise else drafter.rows) - 1


class RoundGraphs(NamedTuple):
    """A round is one graph, unless the host has work to do in the middle of it.

    Attributes:
        drafting: The drafter's part, if the host reads the drafts.
        choosing: The choice of the tokens, if that waits for the masks of constraints.
    """

    drafting: Graph | None
    main: Graph
    choosing: Graph | None


class Rounds:
    """Captures the graphs for each number of lanes and of rows a lane, when they are first needed.

    Attributes:
        drafts: [lanes, rows - 1] on the host; -1 ends a draft. The host writes them if it drafts,
            and reads a drafter's if a constraint or the network's host input needs them.
    """

    def __init__(self, passes: Passes, lanes: Lanes, count: int, rows: int) -> None:
        self._passes, self._lanes = passes, lanes
        self._device = dev = passes.network.device
        self._drafts = dev.zeros((count, rows), "int32")[:, 1:]
        self.drafts = self._drafts.numpy()
        self._graphs: dict[tuple[int, int, Controls], RoundGraphs] = {}
        self._costs: dict[int, list[float]] = {}

    def graphs(self, count: int, rows: int, controls: Controls) -> RoundGraphs:
        if (key := (count, rows, controls)) not in self._graphs:
            self._graphs[key] = self._capture(count, rows, controls)
        return self._graphs[key]

    def _capture(self, count: int, rows: int, controls: Controls) -> RoundGraphs:
        if drafter := self._passes.drafter:
            self.costs(count)  # which cannot be measured during a capture
        stages = self._stages(count, rows, controls)

        def record(number: int) -> Graph:
            return self._device._record(lambda: list(itertools.islice(stages, number)))[0]

        drafting = record(1) if drafter and rows > 1 and self._shows_drafts(controls) else None
        main = record(_STAGES - (drafting is not None) - controls.masks)
        return RoundGraphs(drafting, main, record(1) if controls.masks else None)

    def costs(self, count: int) -> list[float]:
        """The seconds of a drafter's round of that many lanes, by its rows in all."""
        if count not in self._costs:
            assert self._passes.drafter
            self._costs[count] = self._measure(self._passes.drafter, count)
        return self._costs[count]

    def _shows_drafts(self, controls: Controls) -> bool:
        return controls.masks or self._passes.network.host_input is not None

    def _stages(self, count: int, rows: int, controls: Controls) -> Iterator[None]:
        """Drafts, runs the network, and chooses the tokens, with a pause after each.

        Under drafts the recurrent states stay as they are until it is known how far they go. The
        keys of rejected rows lie beyond the new position, where the next round writes over them.
        """
        passes, drafter, lanes = self._passes, self._passes.drafter, slice(count)
        state = self._lanes.column("state")[lanes]
        anchors, positions, slots = (state[:, i] for i in (words.TOKEN, words.POSITION, words.SLOT))
        uniforms = self._lanes.uniforms(lanes, rows + (_depth(drafter, rows) if drafter else 0))
        trying = Batch(slots=slots, keep=self._full(count, 0) if rows > 1 else None)
        draft = advice = None
        if drafter and rows > 1:
            ctx, heat = passes.context(positions, trying), self._lanes.column("temperature")
            whole = drafter.propose(anchors, ctx, heat[lanes], uniforms[:, rows:])
            if not drafter.stepwise:
                # A graph's rows cost the same whether they are used or not, so this round verifies
                # all of its own, and advises the host on how many the later ones should have.
                advice = ops.verify_rows(whole.confidence, self._costs[count], lookahead=True)
            arrays = whole.tokens, whole.candidates, whole.probabilities, whole.confidence
            draft = ops.Draft(*(array[:, : rows - 1] for array in arrays))
            if self._shows_drafts(controls):
                self._drafts[lanes, : rows - 1].copy_from(draft.tokens)
        elif rows > 1:
            tokens, certain = self._drafts[lanes, : rows - 1], passes.empty(count, rows - 1, 1)
            certain.copy_from(1)
            draft = ops.Draft(tokens, tokens[..., None], certain, certain[..., 0])
        yield

        commits: list[Callable[[Batch], object]] = []
        window, ctx = anchors[:, None], passes.context(positions, trying)
        if draft:
            window = passes.empty(count, rows, dtype="int32")
            window[:, 0].copy_from(anchors)
            window[:, 1:].copy_from(draft.tokens)
            ctx = passes.context(positions, trying, commits=commits)
        x = passes.forward(window, ctx).reshape(count * rows, -1)
        logits = passes.logits(x).reshape(count, rows, -1)
        yield

        kept = self._lanes.choose(lanes, controls, logits, uniforms[:, :rows], draft, advice)
        for commit in commits:
            commit(kept)
        yield

    def _full(self, lanes: int, value: int) -> Buffer:
        return self._device.array(np.full(lanes, value), "int32", storage="local")

    def _measure(self, drafter: DeviceDrafter, lanes: int) -> list[float]:
        """The seconds of a round of each number of rows in all, from a few that run on padding."""
        passes, zeros = self._passes, self._full(lanes, 0)
        ctx = passes.context(zeros, Batch(slots=self._full(lanes, -1)))
        widths, graphs = sorted({1, (drafter.rows + 1) // 2, drafter.rows}), []
        greedy = self._device.zeros((lanes, drafter.rows), storage="local")

        def run(window: Buffer) -> None:
            if depth := _depth(drafter, window.shape[1]):
                drafter.propose(window[:, 0], ctx, greedy[:, 0], greedy[:, :depth])
            passes.logits(passes.forward(window, ctx).reshape(window.size, -1))

        for rows in widths:
            # The tokens differ, so that they take different experts.
            tokens = np.arange(lanes * rows).reshape(lanes, rows) % passes.network.vocabulary
            window = self._device.array(tokens, "int32", storage="local")
            graphs.append(self._device._record(functools.partial(run, window))[0])
        # In turns, so that a device that is still speeding up favours none of them.
        seconds = np.min([[max(x._device_seconds(), 1e-9) for x in graphs] for _ in range(2)], 0)
        totals = np.arange(lanes * drafter.rows + 1) / lanes
        costs: list[float] = np.interp(totals, widths, np.maximum.accumulate(seconds)).tolist()
        return costs
