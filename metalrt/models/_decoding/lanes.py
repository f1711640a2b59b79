"""The generating sequences as the device sees them, and the ops that end each round."""

import dataclasses
from typing import NamedTuple, TypedDict

import numpy as np

from metalrt import Batch, Buffer, ops
from metalrt._plan.layout import ceil_div
from metalrt.models._decoding.sampling import Sampling
from metalrt.models._decoding.slots import Slot
from metalrt.models._network import Network
from metalrt.ops._decoding import op as words

_FLOATS = {"temperature": 0, "top_p": 1, "min_p": 0, "presence_penalty": 0, "repetition_penalty": 1}


@dataclasses.dataclass(eq=False)
class Run:
    """One call of `start` or `generate`.

    Attributes:
        first, end: It generates its slot's tokens from `first` on, and before `end`, which a
            stop brings forward.
        reported: The caller has had the tokens before this one.
        turn: Which of its slot's two reports is to be read next.
        abandoned: Nobody wants more. This is all that a dying iterator sets, since the collector
            may end one in the middle of a round.
    """

    slot: Slot
    sampling: Sampling
    seed: int
    stops: frozenset[int]
    first: int
    end: int
    reported: int
    turn: int = 0
    abandoned: bool = False

    @property
    def finished(self) -> bool:
        return len(self.slot.tokens) >= self.end or self.slot.failure is not None

    @property
    def penalised(self) -> bool:
        return bool(self.sampling.presence_penalty) or self.sampling.repetition_penalty is not None


class Settings(TypedDict):
    """The keywords that `ops.sample` and `ops.accept` share."""

    temperature: Buffer
    top_k: Buffer
    top_p: Buffer
    min_p: Buffer
    counts: Buffer | None
    presence_penalty: Buffer | None
    repetition_penalty: Buffer | None


class Group(NamedTuple):
    """Views of some neighbouring lanes."""

    state: Buffer
    stops: Buffer
    seeds: Buffer
    settings: Settings
    reports: Buffer
    vocabulary: int

    @property
    def tokens(self) -> Buffer:
        return self.state[:, words.TOKEN]

    @property
    def positions(self) -> Buffer:
        return self.state[:, words.POSITION]

    @property
    def slots(self) -> Buffer:
        return self.state[:, words.SLOT]

    @property
    def kept(self) -> Batch:
        """After `advance`: how far the round has moved each state."""
        return Batch(slots=self.state[:, words.KEPT_SLOT], keep=self.state[:, words.KEPT])

    def uniforms(self, count: int) -> Buffer:
        return ops.uniforms(self.seeds, self.positions, count)

    def advance(self, tokens: Buffer, advice: Buffer | None = None) -> None:
        arrays, counts = (self.state, tokens, self.stops, self.reports), self.settings["counts"]
        words.advance(*arrays, vocabulary=self.vocabulary, advice=advice, counts=counts)

    def draw(self, logits: Buffer) -> None:
        """Ends a round of one row a lane."""
        tokens = ops.sample(logits, uniforms=self.uniforms(1)[:, 0], **self.settings)
        self.advance(tokens[:, None])


class Lanes:
    """A table with a row for each run that is generating, and then rows of padding.

    Runs fill it from the top with no gaps, so that a round covers only as many rows as it needs.
    """

    def __init__(self, network: Network, count: int, slots: int, rows: int) -> None:
        self.runs: list[Run] = []
        self._device = dev = network.device
        self._vocabulary = network.vocabulary
        fields: list[tuple[str, str, tuple[int, ...]]] = [("seed", "i8", ()), ("top_k", "i4", ())]
        fields += [("state", "i4", (words.LANE_WORDS,)), *((name, "f4", ()) for name in _FLOATS)]
        fields.append(("stops", "i4", (ceil_div(network.vocabulary, 32),)))
        self._row = np.dtype(fields, align=True)
        self._table = dev.zeros((count, self._row.itemsize), "uint8", storage="local")
        self._counts: Buffer | None = None
        self._reports = dev.zeros((slots, 2, words.REPORT_WORDS + rows), "int32")
        self._readable = self._reports.numpy()
        self.clear()

    def _column(self, name: str) -> Buffer:
        field = np.empty(2, self._row)[name]
        offset = self._row.fields[name][1] if self._row.fields else 0
        shape = (len(self._table), *field.shape[1:])
        return self._table._strided(shape, field.strides, offset, field.dtype)

    def group(self, first: int, stop: int, penalised: bool) -> Group:
        def part(name: str) -> Buffer:
            return self._column(name)[first:stop]

        counts = self._counts if penalised else None
        settings = Settings(
            temperature=part("temperature"),
            top_k=part("top_k"),
            top_p=part("top_p"),
            min_p=part("min_p"),
            counts=None if counts is None else counts[first:stop],
            presence_penalty=part("presence_penalty") if penalised else None,
            repetition_penalty=part("repetition_penalty") if penalised else None,
        )
        arrays = part("state"), part("stops"), part("seed")
        return Group(*arrays, settings, self._reports, self._vocabulary)

    def add(self, run: Run) -> Group:
        """Gives a run the next lane, at its slot's last token."""
        lane, tokens = len(self.runs), run.slot.tokens
        row = np.zeros(1, self._row)
        state = row["state"][0]
        state[[words.TOKEN, words.SLOT]] = tokens[-1], run.slot.index
        state[[words.POSITION, words.REMAINING]] = len(tokens) - 1, run.end - len(tokens)
        row["seed"], row["top_k"] = run.seed, run.sampling.top_k or 0
        for name, neutral in _FLOATS.items():
            row[name] = neutral if (value := getattr(run.sampling, name)) is None else value
        for token in run.stops:
            row["stops"].view(np.uint32)[0, token // 32] |= 1 << token % 32
        if run.penalised:
            self._count(lane, tokens[run.first :])
        self._table[lane].copy_from(row.view(np.uint8))
        run.turn = 0
        self.runs.append(run)
        return self.group(lane, lane + 1, run.penalised)

    def _count(self, lane: int, tokens: list[int]) -> None:
        if self._counts is None:
            shape, dev = (len(self._table), self._vocabulary), self._device
            self._counts = dev.zeros(shape, "int32", storage="local")
        self._counts[lane].copy_from(np.bincount(np.array(tokens, int), None, self._vocabulary))

    def remove(self, run: Run) -> None:
        """The last lane takes its place. Rounds that are queued already see the old order."""
        lane, last = self.runs.index(run), len(self.runs) - 1
        if lane < last:
            self._table[lane].copy_from(self._table[last])
            if self._counts is not None and self.runs[last].penalised:
                self._counts[lane].copy_from(self._counts[last])
            self.runs[lane] = self.runs[last]
        self.runs.pop()
        self._pad(last, last + 1)

    def clear(self) -> None:
        self.runs = []
        self._pad(0, len(self._table))

    def _pad(self, first: int, stop: int) -> None:
        self._column("state")[first:stop, words.TOKEN : words.SLOT + 1].copy_from(-1)

    def read(self, run: Run) -> tuple[list[int], int]:
        """The tokens and the advice of a run's next round, which must have finished."""
        report: list[int] = self._readable[run.slot.index, run.turn].tolist()
        run.turn ^= 1
        return report[words.REPORT_WORDS :][: report[words.COUNT]], report[words.ADVICE]

    def wait(self) -> None:
        """For every round that has been queued."""
        self._reports.numpy()
