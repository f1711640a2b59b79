"""Does on a device what the scheduler has decided. Nothing else in the decoder touches one."""

import contextlib
import dataclasses
from collections.abc import Sequence

from metalrt import ExecutionError
from metalrt._core.graph import Ticket
from metalrt.models._constraint import compute_together
from metalrt.models._context import PAGE, State
from metalrt.models._decoding.budget import Budget, Shapes
from metalrt.models._decoding.caches import Caches
from metalrt.models._decoding.depth import Depth
from metalrt.models._decoding.lanes import Controls, Lanes
from metalrt.models._decoding.passes import Passes
from metalrt.models._decoding.pool import PagePool
from metalrt.models._decoding.request import Report, Request, Status
from metalrt.models._decoding.rounds import RoundGraphs, Rounds, bucket
from metalrt.models._decoding.work import STEPPED, Copy, Limits, Piece
from metalrt.models._drafters import Drafter, LookupDrafter
from metalrt.models._network import Network

_CHUNKS = {"cpu": 256, "metal": 512, "cuda": 2048}  # prompt tokens in a step
_SHARED_CHUNK = 512  # at most, while other sequences wait for their next token
# macOS ends GPU work that keeps the display waiting, so a chunk shrinks beyond 16,384 keys.
_PAIRS = {"metal": 1 << 23}
_ADVICE_WEIGHT = 0.25  # of the newest round, in the running mean


def shapes_of(network: Network, drafter: Drafter | None, slots: int, context: int) -> Shapes:
    rows, caches = drafter.rows if drafter else 1, list(network.caches)
    if drafter and not isinstance(drafter, LookupDrafter):
        caches += drafter.caches
    # A round may run rows beyond the last token that it keeps.
    length = context + rows - 1
    return Shapes(caches, slots, length, _CHUNKS[network.device.kind] + 2 * rows, length)


class DeviceRunner:
    """The caches, lanes and graphs of one decoder.

    Attributes:
        limits, pool: For its scheduler.
        memory: The bytes of its pages, states and snapshots.
    """

    def __init__(
        self, network: Network, drafter: Drafter | None, shapes: Shapes, old: Caches | None = None
    ) -> None:
        self._device = dev = network.device
        self.shapes, slots = shapes, shapes.slots
        self.pool = PagePool(shapes.pages, PAGE, shapes.snapshots)
        self.memory = Budget(shapes).total(shapes.pages, shapes.snapshots)
        rows, chunk, exact = drafter.rows if drafter else 1, _CHUNKS[dev.kind], dev.kind == "cpu"
        self.context = shapes.length - rows + 1
        reach = chunk if any(map(shapes.ring, shapes.caches)) else None
        if any(isinstance(cache, State) for cache in shapes.caches):
            reach = 0
        pairs = _PAIRS.get(dev.kind, chunk * shapes.length)
        self.limits = Limits(slots, rows, chunk, min(chunk, _SHARED_CHUNK), pairs, reach, exact)

        self._guesser = drafter if isinstance(drafter, LookupDrafter) else None
        beside = None if isinstance(drafter, LookupDrafter) else drafter
        self.caches = Caches(dev, shapes, network.width, old)
        self.passes = Passes(network, beside, self.caches, bucket(slots) * rows)
        self.lanes = Lanes(dev, network.vocabulary, bucket(slots), slots, rows)
        self.rounds = Rounds(self.passes, self.lanes, bucket(slots), rows)
        self.advice = float(rows)  # the running mean of the rows that are worth verifying
        self.depth = Depth(rows) if beside and beside.stepwise else None
        self._ahead = dev.kind != "cpu" and self._guesser is None and not network.host_input
        # With more, the CPU's greedy tokens could differ from the plain ones.
        self._most_rows = min(rows, STEPPED) if exact else rows

    def copy(self, copy: Copy) -> None:
        self.caches.copy(copy)

    def wait(self) -> None:
        if self._device.kind != "cpu":
            self._device.synchronize()

    def reset(self) -> None:
        with contextlib.suppress(ExecutionError):  # that of work queued behind a failure
            self.wait()
        self.lanes.clear()
        self.caches.reset()

    def runs_ahead(self, requests: Sequence[Request]) -> bool:
        """The device cannot see a run end that only its grammar ends."""
        matchers = (request.run.matcher for request in requests)
        return self._ahead and not any(matcher and matcher.ends_run for matcher in matchers)

    def prefill(self, pieces: Sequence[Piece]) -> list[Report]:
        self.caches.upload(piece.request for piece in pieces)
        prompts = [piece for piece in pieces if not piece.stepped]
        self.passes.prefill(prompts, "chunked" if self.limits.exact else "auto")
        self.passes.prefill([piece for piece in pieces if piece.stepped], "auto")
        drawing = [piece.request for piece in pieces if piece.draws]
        if not drawing:
            self.wait()
            return []
        logits = self.passes.last_logits([request.slot for request in drawing])
        self._device.flush()
        self.lanes.hold(drawing)
        lanes = slice(len(self.lanes.held) - len(drawing), len(self.lanes.held))
        first = _Choice(self, 1, Controls.of([request.run for request in drawing]), {})
        first.fill_masks(lanes)

        def draw() -> None:
            self.lanes.choose(lanes, first.controls, logits[:, None], self.lanes.uniforms(lanes, 1))

        self._device._compile_ahead((logits.shape[1], first.controls), draw)
        draw()
        self.wait()
        return [first.report(request) for request in drawing]

    def prepare(self, requests: Sequence[Request]) -> "_Round":
        self.caches.upload(requests)
        self.lanes.hold(requests)
        count = bucket(len(requests))
        if self._guesser:
            drafted = self._guess(self._guesser)
            rows = bucket(1 + max(drafted.values()))
        else:
            rows = self._device_rows(count)
            drafted = dict.fromkeys(requests, rows - 1)
        controls = Controls.of([request.run for request in requests])
        graphs = self.rounds.graphs(count, rows, controls)
        return _Round(self, rows, controls, drafted, graphs)

    def _guess(self, guesser: LookupDrafter) -> dict[Request, int]:
        """Writes each lane's drafts, and gives how many each has."""
        drafted = {}
        for lane, (request, run) in enumerate(self.lanes.held):
            draft = guesser.prepare(request.slot, request.tokens)
            draft = draft[: run.end - len(request.tokens) - 1]
            self.rounds.drafts[lane] = draft + [-1] * (self.limits.rows - 1 - len(draft))
            drafted[request] = len(draft)
        return drafted

    def _device_rows(self, count: int) -> int:
        """The rows of each lane in the next round, when the host does not draft."""
        if self.depth:
            return self.depth.rows(self.rounds.costs(count)[count::count])
        return min(bucket(max(round(self.advice), 2)), self._most_rows)

    def warm_up(self) -> None:
        """Captures the plain round for each number of lanes."""
        rows = 1 if self._guesser else self._most_rows
        for count in sorted({bucket(count + 1) for count in range(self.limits.slots)}):
            self.rounds.graphs(count, rows, Controls())


@dataclasses.dataclass
class _Choice:
    """The host's part in choosing tokens, at the end of a prompt or of a round."""

    runner: DeviceRunner
    rows: int
    controls: Controls
    drafted: dict[Request, int]
    errors: dict[Request, Exception] = dataclasses.field(default_factory=dict, init=False)

    def fill_masks(self, lanes: slice) -> None:
        if not self.controls.masks:
            return
        masks, drafts = self.runner.lanes.masks[1], self.runner.rounds.drafts
        bound = {}
        for lane, (request, run) in enumerate(self.runner.lanes.held[lanes], lanes.start):
            if run.matcher and run.status in (Status.PREFILL, Status.DECODING):
                bound[lane, request] = run.matcher, request.tokens[run.first :]
            else:
                masks[lane, : self.rows] = -1
        compute_together(list(bound.values()))
        for (lane, request), (matcher, generated) in bound.items():
            tried = [token for token in drafts[lane, : self.rows - 1].tolist() if token >= 0]
            try:
                kept = matcher.fill(generated, tried, masks[lane, : self.rows])
                masks[lane, kept : self.rows] = 0  # a row that allows nothing ends the round
            except Exception as error:  # a user's function can raise anything
                masks[lane], self.errors[request] = 0, error

    def report(self, request: Request) -> Report:
        runner, run, error = self.runner, request.run, self.errors.get(request)
        tokens, logprobs, advice = runner.lanes.read(request, self.rows, self.controls.top)
        if runner.depth and tokens:
            runner.depth.note(self.rows - 1, len(tokens) - 1)
        if advice:
            runner.advice += _ADVICE_WEIGHT * (advice - runner.advice) / len(self.drafted)
        complete = False
        if tokens and run.matcher and run.matcher.ends_run:
            try:
                complete = run.matcher.complete(request.tokens[run.first :] + tokens)
            except ValueError as failure:
                return Report([], [], error=failure)
        return Report(tokens, logprobs, self.drafted.get(request, 0), complete, error)


@dataclasses.dataclass
class _Round(_Choice):
    """The engine's `Round`: the graphs to replay, and the tickets of those that are queued."""

    graphs: RoundGraphs
    drafting: Ticket | None = None
    ticket: Ticket | None = None  # of the last graph

    def launch(self) -> None:
        if self.graphs.drafting is not None:
            self.drafting = self.graphs.drafting.replay()
        if self.runner.passes.network.host_input:
            self._supply()
        ticket = self.graphs.main.replay()
        self.ticket = ticket if self.graphs.choosing is None else None

    def _supply(self) -> None:
        """Makes the network's host input, for each lane's last token and its drafts."""
        if self.drafting:
            self.drafting.wait()
        runner, lanes = self.runner, slice(len(self.drafted))
        texts = [request.tokens for request, _ in runner.lanes.held[lanes]]
        drafts = runner.rounds.drafts[lanes, : self.rows - 1].tolist()
        runner.passes.supply(
            (text, len(text) - 1, text[-1:] + new) for text, new in zip(texts, drafts, strict=True)
        )

    def finish(self) -> None:
        """The host makes the constraints' masks while the forward pass runs."""
        if self.ticket is None and self.graphs.choosing is not None:
            if self.drafting:
                self.drafting.wait()
            self.fill_masks(slice(0, len(self.drafted)))
            self.ticket = self.graphs.choosing.replay()

    def wait(self) -> None:
        assert self.ticket is not None
        self.ticket.wait()
