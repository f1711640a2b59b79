"""The one thread that owns the decoder, and runs every request's jobs on it."""

import queue
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from metalrt import models
from metalrt._server.fields import ApiError
from metalrt.models._constraint import AnyConstraint
from metalrt.models._decoding.request import TokenLogprob
from metalrt.models._text.formats import AnswerFormat, ToolCall
from metalrt.models._text.parser import AnswerParser, Part
from metalrt.models._text.stream import TextStream

_SCORED_AT_ONCE = 256  # tokens of a prompt, between two steps of the other jobs


@dataclass
class Update:
    """What a job has produced since its last update. Its last one has `ended`."""

    job: "Job"
    parts: list[Part] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    ended: bool = False


@dataclass(eq=False)
class Job:
    """One answer to generate. Only the engine writes it, but for `cancelled`.

    Attributes:
        scores_prompt: Whether the log-probabilities begin with those of the prompt.
        one_call: Whether the first tool call ends the answer.
        reasoned: How many of the `generated` tokens were reasoning.
        finish: None while it runs; then "stop", "length" or "tool_calls".
    """

    ids: list[int]
    max_tokens: int
    sampling: models.Sampling
    text: TextStream
    logprobs: int | None
    parser: AnswerParser = field(default_factory=lambda: AnswerParser(AnswerFormat(), ""))
    constraint: AnyConstraint | None = None
    scores_prompt: bool = False
    one_call: bool = False

    report: Callable[[Update], object] = field(init=False)
    cancelled: bool = False
    scored: int = 0
    cached: int = 0
    generated: int = 0
    reasoned: int = 0
    calls: int = 0
    finish: str | None = None
    error: ApiError | None = None


def _as_api_error(error: Exception) -> ApiError:
    """A ValueError is the request's own doing, such as a schema that no text can fit."""
    if isinstance(error, ValueError):
        return ApiError(400, str(error))
    traceback.print_exception(error)
    return ApiError(500, str(error))


class Engine:
    """Starts jobs in their order as sequences come free, and never waits for a client."""

    def __init__(self, model: models.Model, decoder: models.Decoder, sequences: int) -> None:
        self._decoder, self._stops, self.sequences = decoder, model._stop_tokens, sequences
        self._inbox = queue.SimpleQueue[Job | None]()
        self.waiting: list[Job] = []
        self.running: dict[Job, models.Sequence] = {}
        self.refusing = False
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, jobs: Sequence[Job], report: Callable[[Update], object]) -> None:
        """Queues the jobs. `report` is called from the engine's thread, and must not block."""
        for job in jobs:
            job.report = report
            self._inbox.put(job)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            while not self._inbox.empty() or not (self.waiting or self.running):
                if (job := self._inbox.get()) is None:
                    return
                self.waiting.append(job)
            for job in [*self.waiting, *self.running]:
                if self.refusing:
                    self._fail(job, ApiError(503, "the server is shutting down"))
                elif job.cancelled:
                    self._fail(job, ApiError(499, "the client left"))
            self._admit()
            self._step()

    def _admit(self) -> None:
        for job in list(self.waiting):
            if len(self.running) == self.sequences:
                break
            # A request's other choices wait until their prompt is in the prefix cache.
            if not any(other.ids is job.ids and not other.generated for other in self.running):
                self._guarded(self._open, job)

    def _step(self) -> None:
        try:
            new = self._decoder.step()
        except Exception as error:
            failed = getattr(error, "sequence", None)
            for job, sequence in list(self.running.items()):
                if failed in (sequence, None):
                    self._fail(job, _as_api_error(error))
            return
        for job, sequence in list(self.running.items()):
            if job.scores_prompt and job.scored < len(job.ids):
                self._guarded(self._score, job)
            elif sequence in new or sequence.done:
                self._guarded(self._take, job, new.get(sequence, []))

    def _guarded(self, work: Callable[..., None], job: Job, *arguments: object) -> None:
        """Keeps one job's failure from ending the others, or the thread."""
        try:
            work(job, *arguments)
        except Exception as error:
            self._fail(job, _as_api_error(error))

    def _open(self, job: Job) -> None:
        self.running[job] = self._decoder.sequence()
        self.waiting.remove(job)
        if not job.scores_prompt:
            self._start(job, job.ids)

    def _start(self, job: Job, ids: list[int]) -> None:
        self.running[job].start(
            ids, job.max_tokens, job.sampling, logprobs=job.logprobs, constraint=job.constraint
        )

    def _score(self, job: Job) -> None:
        sequence, piece = self.running[job], job.ids[job.scored : job.scored + _SCORED_AT_ONCE]
        sequence.score(piece, logprobs=job.logprobs)
        job.scored += len(piece)
        job.report(Update(job, logprobs=list(sequence.logprobs)))
        if job.scored == len(job.ids):
            self._start(job, [])

    def _take(self, job: Job, tokens: list[int]) -> None:
        """Turns new tokens into parts, up to the one that ends the answer."""
        sequence, update, first = self.running[job], Update(job), job.generated
        job.cached, finish = sequence.cached_tokens, sequence.finish_reason
        for token in tokens:
            job.generated += 1
            job.reasoned += job.parser.thinking
            if token not in self._stops:
                update.parts += job.parser.push(job.text.push(token))
            called = job.one_call and any(isinstance(part, ToolCall) for part in update.parts)
            if called or job.text.stopped is not None:
                finish = "stop"
                break
        if job.logprobs is not None:
            update.logprobs = list(sequence.logprobs[first : job.generated])
        if finish:
            update.parts += job.parser.push(job.text.finish()) + job.parser.finish()
        job.calls += sum(isinstance(part, ToolCall) for part in update.parts)
        if finish:
            job.finish = "tool_calls" if job.calls and finish == "stop" else finish
            self._end(update)
        elif update.parts or update.logprobs:
            job.report(update)

    def _fail(self, job: Job, error: ApiError) -> None:
        job.error = error
        self._end(Update(job))

    def _end(self, update: Update) -> None:
        if update.job in self.running:
            self.running.pop(update.job).close()
        elif update.job in self.waiting:
            self.waiting.remove(update.job)
        update.ended = True
        update.job.report(update)
