"""The graphs of a round: plain, with drafts from the host, and with a drafter's."""

from collections.abc import Callable

import numpy as np

from metalrt import Batch, Buffer, Graph, ops
from metalrt.models._decoding.lanes import Group, Lanes
from metalrt.models._decoding.passes import WINDOW, Passes
from metalrt.models._drafters import Drafter


def bucket(count: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, ..., so that a few graphs serve every count."""
    step = 1 << max((count - 1).bit_length() - 2, 0)
    return -(-count // step) * step


class Rounds:
    """Captures a graph for each number of lanes and of rows a lane, when it is first needed.

    Attributes:
        drafts: [lanes, rows - 1], which the host fills when there is no drafter. -1 ends a draft.
    """

    def __init__(self, passes: Passes, lanes: Lanes, count: int, rows: int) -> None:
        self._passes, self._lanes = passes, lanes
        self._device = dev = passes.network.device
        self._drafts = dev.zeros((count, rows), "int32")[:, 1:]
        self.drafts = self._drafts.numpy()
        self._graphs: dict[tuple[int, int, bool], Graph] = {}
        self._costs: dict[int, list[float]] = {}

    def graph(self, count: int, rows: int, penalised: bool) -> Graph:
        key = count, rows, penalised
        if key not in self._graphs:
            drafter = self._passes.drafter
            size = max(WINDOW // rows, 1) if self._device.kind == "cpu" else count
            spans = [(first, min(first + size, count)) for first in range(0, count, size)]
            for lanes in {stop - first for first, stop in spans} - self._costs.keys():
                self._costs[lanes] = self._measure(drafter, lanes) if drafter else []
            with self._device.capture() as graph:
                for first, stop in spans:
                    group = self._lanes.group(first, stop, penalised)
                    if drafter is not None:
                        self._drafted(group, drafter, rows)
                    elif rows > 1:
                        self._looked_up(group, self._drafts[first:stop, : rows - 1])
                    else:
                        self._plain(group)
            self._graphs[key] = graph
        return self._graphs[key]

    def _plain(self, group: Group) -> None:
        x = self._passes.forward(group.tokens[:, None], group.positions, Batch(slots=group.slots))
        group.draw(self._passes.logits(x[:, 0]))

    def _looked_up(self, group: Group, tokens: Buffer) -> None:
        certain = self._passes.empty(*tokens.shape, 1)
        certain.copy_from(1)
        draft = ops.Draft(tokens, tokens[..., None], certain, certain[..., 0])
        self._verify(group, draft, group.uniforms(tokens.shape[1] + 1))

    def _drafted(self, group: Group, drafter: Drafter, rows: int) -> None:
        """A graph's rows cost the same whether they are used or not, so this round verifies all
        of its own, and `verify_rows` advises the host on how many the later ones should have.
        """
        uniforms = group.uniforms(rows + drafter.rows - 1)
        step = self._passes.drafting(group.positions, Batch(slots=group.slots))
        draft = drafter.propose(
            group.tokens, step, group.settings["temperature"], uniforms[:, rows:]
        )
        advice = ops.verify_rows(draft.confidence, self._costs[len(uniforms)], lookahead=True)
        arrays = draft.tokens, draft.candidates, draft.probabilities, draft.confidence
        tried = ops.Draft(*(array[:, : rows - 1] for array in arrays))
        self._verify(group, tried, uniforms[:, :rows], advice)

    def _verify(
        self, group: Group, draft: ops.Draft[Buffer], uniforms: Buffer, advice: Buffer | None = None
    ) -> None:
        """The recurrent states stay as they are until it is known how far they go. The keys of
        rejected rows lie beyond the new position, where the next round writes over them.
        """
        lanes, rows = uniforms.shape
        window = self._passes.empty(lanes, rows, dtype="int32")
        window[:, 0].copy_from(group.tokens)
        window[:, 1:].copy_from(draft.tokens)
        commits: list[Callable[[Batch], object]] = []
        batch = Batch(slots=group.slots, keep=self._constant(lanes, 0))
        x = self._passes.forward(window, group.positions, batch, commits)
        logits = self._passes.logits(x.reshape(lanes * rows, -1)).reshape(lanes, rows, -1)
        group.advance(ops.accept(logits, draft, uniforms=uniforms, **group.settings).tokens, advice)
        for commit in commits:
            commit(group.kept)

    def _constant(self, lanes: int, value: int) -> Buffer:
        dev = self._device
        return dev.array(np.full(lanes, value), "int32", storage="local")

    def _measure(self, drafter: Drafter, lanes: int) -> list[float]:
        """The seconds of a round of each number of rows in all, from a few that run on padding."""
        passes, zeros = self._passes, self._constant(lanes, 0)
        batch = Batch(slots=self._constant(lanes, -1))
        widths, seconds = sorted({1, (drafter.rows + 1) // 2, drafter.rows}), []
        for rows in widths:
            window = self._constant(lanes * rows, 0).reshape(lanes, rows)
            with self._device.capture() as graph:
                drafter.propose(zeros, passes.drafting(zeros, batch))
                passes.logits(passes.forward(window, zeros, batch).reshape(lanes * rows, -1))
            seconds.append(max(min(graph._device_seconds() for _ in range(2)), 1e-9))
        totals = np.arange(lanes * drafter.rows + 1) / lanes
        costs: list[float] = np.interp(totals, widths, np.maximum.accumulate(seconds)).tolist()
        return costs
