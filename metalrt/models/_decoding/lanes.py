"""The decoding sequences as the device sees them, and the ops that end each round.

A lane is a row of a table: a sequence's last token, its position and its settings. `advance`
updates the row on the device, so the next round needs nothing from the host.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from metalrt import Batch, Buffer, Device, ops
from metalrt.models._decoding.request import Request, Run, Status, TokenLogprob
from metalrt.ops._decoding import op as words

MOST_TOP = 20
_TOPS = 0, 5, MOST_TOP  # that graphs are captured for
# The settings of `Sampling` that are columns of the table, with their neutral values.
_FILTERS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}


class Controls(NamedTuple):
    """What some lanes need beyond `sample`. Each combination has its own graphs."""

    penalties: bool = False
    bias: bool = False
    masks: bool = False
    top: int | None = None

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "Controls":
        top = max((run.top for run in runs if run.top is not None), default=None)
        return cls(
            any(map(_is_penalised, runs)),
            any(run.sampling.logit_bias for run in runs),
            any(run.matcher for run in runs),
            None if top is None else next(size for size in _TOPS if size >= top),
        )


def _is_penalised(run: Run) -> bool:
    sampling = run.sampling
    repeats = sampling.repetition_penalty not in (None, 1)
    return repeats or bool(sampling.presence_penalty or sampling.frequency_penalty)


def _set_bits(row: np.ndarray, tokens: Iterable[int]) -> None:
    ids = np.fromiter(tokens, np.uint32)
    np.bitwise_or.at(row.view(np.uint32), ids >> 5, np.uint32(1) << (ids & 31))


def logprob_rows(logits: Buffer, tokens: Buffer, top: int, out: Buffer) -> None:
    """Packs `ops.logprobs` into int32 [..., 1 + 2 * top], for `read_logprobs`."""
    floats = out._strided(out.shape, out.strides, 0, "float32")
    ops.logprobs(
        logits, tokens, top, out=(floats[..., 0], floats[..., 1 : 1 + top], out[..., 1 + top :])
    )


def read_logprobs(tokens: Sequence[int], rows: np.ndarray, wanted: int) -> list[TokenLogprob]:
    top = rows.shape[1] // 2
    values = rows.view(np.float32)[:, : 1 + wanted].tolist()
    best = rows[:, 1 + top : 1 + top + wanted].tolist()
    return [
        TokenLogprob(token, row[0], {t: x for t, x in zip(ids, row[1:], strict=True) if t >= 0})
        for token, row, ids in zip(tokens, values, best, strict=True)
    ]


class Lanes:
    """A table with a row for each run that is decoding, and then rows of padding.

    Runs fill it from the top with no gaps, so that a round covers only as many rows as it needs.
    """

    def __init__(self, dev: Device, vocabulary: int, count: int, slots: int, rows: int) -> None:
        self._device, self._vocabulary, self._rows = dev, vocabulary, rows
        self._words = -(-vocabulary // 32)
        fields: list[tuple[str, str, tuple[int, ...]]] = [("seed", "i8", ())]
        fields += [("state", "i4", (words.LANE_WORDS,)), ("stops", "i4", (self._words,))]
        for name, neutral in (_FILTERS | _PENALTIES).items():
            fields.append((name, "i4" if isinstance(neutral, int) else "f4", ()))
        self._row = np.dtype(fields, align=True)
        self._table = dev.zeros((count, self._row.itemsize), "uint8", storage="local")
        self._wide: dict[str, Buffer] = {}  # the columns as long as the vocabulary, once needed
        size = words.REPORT_WORDS + rows * (2 + 2 * MOST_TOP)
        self._reports = dev.zeros((slots, 2, size), "int32")
        self._readable = self._reports.numpy()
        masks = dev.zeros((count, rows, self._words), "int32")
        self.masks = masks, masks.numpy()  # the tokens that constraints allow, and the host's view
        self.clear()

    def clear(self) -> None:
        self.held: list[tuple[Request, Run]] = []
        self._turns: dict[Run, int] = {}  # which of its slot's two reports is to be read next
        self._padded = len(self._table)  # the rows from this one on are known to be padding

    def column(self, name: str) -> Buffer:
        field = np.empty(2, self._row)[name]
        offset = self._row.fields[name][1] if self._row.fields else 0
        shape = (len(self._table), *field.shape[1:])
        return self._table._strided(shape, field.strides, offset, field.dtype)

    def _wide_column(self, name: str) -> Buffer:
        if name not in self._wide:
            shape = len(self._table), self._words if name == "seen" else self._vocabulary
            dtype = "float32" if name == "bias" else "int32"
            self._wide[name] = self._device.zeros(shape, dtype, storage="local")
        return self._wide[name]

    def hold(self, requests: Sequence[Request]) -> None:
        """Drops the runs that have stopped decoding, and gives these requests lanes at the end.

        Rounds that are queued already see the old order.
        """
        for lane in reversed(range(len(self.held))):
            if self.held[lane][1].status is not Status.DECODING:
                del self._turns[self.held[lane][1]]
                last = self.held.pop()
                if lane < len(self.held):
                    self.held[lane] = last
                    for array in (self._table, *self._wide.values()):
                        array[lane].copy_from(array[len(self.held)])
        if new := [request for request in requests if request.run not in self._turns]:
            rows, first = np.zeros(len(new), self._row), len(self.held)
            for index, request in enumerate(new):
                self._describe(rows[index], first + index, request)
            self._table[first : first + len(new)].copy_from(
                rows.view(np.uint8).reshape(len(new), -1)
            )
            self.held += [(request, request.run) for request in new]
            self._turns |= {request.run: 0 for request in new}
        if self._padded > len(self.held):
            state = self.column("state")[len(self.held) : self._padded]
            state[:, words.TOKEN : words.SLOT + 1].copy_from(-1)
        self._padded = len(self.held)

    def _describe(self, row: np.ndarray, lane: int, request: Request) -> None:
        run, tokens, state = request.run, request.tokens, row["state"]
        state[words.TOKEN], state[words.SLOT] = tokens[-1], request.slot
        state[words.POSITION], state[words.REMAINING] = len(tokens) - 1, run.end - len(tokens)
        row["seed"] = run.seed
        for name, neutral in (_FILTERS | _PENALTIES).items():
            row[name] = neutral if (value := getattr(run.sampling, name)) is None else value
        if run.stops:
            _set_bits(row["stops"], run.stops)
        if _is_penalised(run):
            counts, seen = np.zeros(self._vocabulary, np.int32), np.zeros(self._words, np.int32)
            np.add.at(counts, np.array(tokens[run.first :], int), 1)
            _set_bits(seen, tokens[: run.first] if run.sampling.repetition_penalty else ())
            self._wide_column("counts")[lane].copy_from(counts)
            self._wide_column("seen")[lane].copy_from(seen)
        if given := run.sampling.logit_bias:
            bias = np.zeros(self._vocabulary, np.float32)
            bias[list(given)] = list(given.values())
            self._wide_column("bias")[lane].copy_from(bias)
        elif "bias" in self._wide:
            self._wide["bias"][lane].copy_from(0)

    def uniforms(self, lanes: slice, count: int) -> Buffer:
        positions = self.column("state")[lanes, words.POSITION]
        return ops.uniforms(self.column("seed")[lanes], positions, count)

    def choose(
        self,
        lanes: slice,
        controls: Controls,
        logits: Buffer,
        uniforms: Buffer,
        draft: ops.Draft[Buffer] | None = None,
        advice: Buffer | None = None,
    ) -> Batch:
        """Ends a round, given logits [L, R, vocabulary]. Returns how far each state is to move."""
        counts = self._wide_column("counts")[lanes] if controls.penalties else None
        shaped = logits
        if controls.penalties or controls.bias or controls.masks:
            repetition, presence, frequency = (
                self.column(name)[lanes] if controls.penalties else None for name in _PENALTIES
            )
            shaped = ops.adjust_logits(
                logits,
                drafts=draft.tokens if draft and controls.penalties else None,
                counts=counts,
                seen=self._wide_column("seen")[lanes] if controls.penalties else None,
                repetition_penalty=repetition,
                presence_penalty=presence,
                frequency_penalty=frequency,
                bias=self._wide_column("bias")[lanes] if controls.bias else None,
                allowed=self.masks[0][lanes, : logits.shape[1]] if controls.masks else None,
                out=logits if controls.top is None else self._shaped(logits.shape),
            )
        heat, top_k, top_p, min_p = (self.column(name)[lanes] for name in _FILTERS)
        if draft is None:
            sample = functools.partial(ops.sample, shaped[:, 0], uniforms=uniforms[:, 0])
            tokens = sample(temperature=heat, top_k=top_k, top_p=top_p, min_p=min_p)[:, None]
        else:
            accept = functools.partial(ops.accept, shaped, draft, uniforms=uniforms)
            tokens = accept(temperature=heat, top_k=top_k, top_p=top_p, min_p=min_p).tokens
        notes = None
        if controls.top is not None:
            shape = (*tokens.shape, 1 + 2 * controls.top)
            notes = self._device.empty(shape, "int32", storage="local")
            logprob_rows(logits, tokens, controls.top, notes)
        state, stops = self.column("state")[lanes], self.column("stops")[lanes]
        words.advance(
            state,
            tokens,
            stops,
            self._reports,
            vocabulary=self._vocabulary,
            advice=advice,
            counts=counts,
            notes=notes,
        )
        return Batch(slots=state[:, words.KEPT_SLOT], keep=state[:, words.KEPT])

    @functools.cached_property
    def _spare_logits(self) -> Buffer:
        return self._device.empty(
            (len(self._table) * self._rows, self._vocabulary), storage="local"
        )

    def _shaped(self, shape: tuple[int, ...]) -> Buffer:
        """Room for adjusted logits, when the model's own must stay for their log-probabilities."""
        return self._spare_logits[: shape[0] * shape[1]].reshape(shape)

    def read(
        self, request: Request, rows: int, top: int | None
    ) -> tuple[list[int], list[TokenLogprob], int]:
        """The tokens, log-probabilities and advice of a run's next round, which has finished."""
        run = request.run
        report = self._readable[request.slot, self._turns[run]]
        self._turns[run] ^= 1
        head: list[int] = report[: words.REPORT_WORDS + rows].tolist()
        tokens, logprobs = head[words.REPORT_WORDS :][: head[words.COUNT]], []
        if run.top is not None and top is not None:
            notes = report[len(head) :][: rows * (1 + 2 * top)].reshape(rows, -1)
            logprobs = read_logprobs(tokens, notes[: len(tokens)], run.top)
        return tokens, logprobs, head[words.ADVICE]
