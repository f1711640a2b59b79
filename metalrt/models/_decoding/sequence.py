"""One sequence of a decoder: it checks each call, and hands the engine a run for it."""

import operator
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from metalrt import Buffer, MetalRTError
from metalrt._types import constructor_shows
from metalrt.models._constraint import AnyConstraint, open_matcher
from metalrt.models._decoding import readers
from metalrt.models._decoding.lanes import MOST_TOP, read_logprobs
from metalrt.models._decoding.request import FinishReason, Request, Run, Status, TokenLogprob
from metalrt.models._decoding.sampling import GREEDY, Sampling

if TYPE_CHECKING:
    from metalrt.models._decoding.decoder import Decoder


def count_of(caller: str, name: str, value: int, least: int, most: int = 2**30 - 1) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise TypeError(f"{caller}: {name} must be an int, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{caller}: {name} must be in {least}..{most}, got {value}")
    return int(value)


@constructor_shows()
class Sequence:
    """A growing list of tokens, with its caches, from `Decoder.sequence`.

    It holds exactly the tokens that it was given or has shown. A `with` block closes it.
    """

    def __init__(self, _decoder: "Decoder") -> None:
        self._decoder, self._engine = _decoder, _decoder._engine
        self._network = _decoder._runner.passes.network
        self._request = Request(-1, weakref.ref(self))

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def tokens(self) -> list[int]:
        """All that was fed, and all that was generated and shown, with the stop token."""
        return self._request.tokens[: self._request.shown]

    @property
    def done(self) -> bool:
        """Whether it has no more tokens to give, until the next `start` or `generate`."""
        request, run = self._request, self._request.run
        if not self._awaits(run):
            return True
        finished = run.status is Status.FINISHED and run.error is None
        return finished and request.shown == len(request.tokens)

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the last `start` or `generate` ended, or None until it has.

        "stop" is a stop token, a complete constraint or the caller's own choice. "length" is
        `max_tokens` or the context's end. "error" is an exception.
        """
        request, run = self._request, self._request.run
        if not self.done or not run.generates:
            return None
        cut = run.status is not Status.ENDED and request.shown < len(request.tokens)
        return "stop" if cut else run.reason or "stop"

    @property
    def cached_tokens(self) -> int:
        """How many of the last call's ids came from the prefix cache, and were not computed."""
        return self._request.run.cached or 0

    @property
    def logprobs(self) -> list[TokenLogprob]:
        """For each token of the last call that asked: its `token`, `logprob` and `top`.

        They are the model's own, before the temperature, penalties, bias and constraint.
        """
        run = self._request.run
        first = run.first if run.generates else run.given
        return run.logprobs[: max(self._request.shown - first, 0)]

    @property
    def _progress(self) -> int:
        return self._request.computed

    def feed(self, ids: Iterable[int], all_logits: bool = False) -> np.ndarray:
        """Appends tokens, and returns the float32 logits after the last, [vocabulary].

        With `all_logits`, those after each: [T, vocabulary]. It ends any generating. If it raises,
        even at Ctrl-C, it has appended nothing.

        Raises:
            MetalRTError: The logits are not finite.
        """
        new = self._checked_ids("feed", ids)
        rows = len(new) if all_logits else 1
        first = self._request.shown + len(new) - rows
        reader = readers.Logits(self._network, first, rows)

        def result(_: Run) -> np.ndarray:
            logits = reader.result.numpy()
            # What is not finite in a row's input reaches each of its logits, so a few tell.
            _require_finite("feed", np.fmax.reduce(logits[:, :64], axis=1))
            return logits if all_logits else logits[0]

        return self._compute(new, first, reader, result)

    def score(self, ids: Iterable[int], *, logprobs: int | None = None) -> np.ndarray:
        """Appends tokens, and returns the float32 log-probability of each, given those before it.

        A sequence's very first token has none, and gives NaN. With `logprobs`, the attribute of
        that name is filled as by `generate`. Otherwise it is like `feed`.
        """
        new = self._checked_ids("score", ids)
        top = 0 if logprobs is None else count_of("score", "logprobs", logprobs, 0, MOST_TOP)
        unscored = int(not self._request.shown)
        first = self._request.shown - 1 + unscored
        reader = readers.Scores(self._network, first, new[unscored:], top)

        def result(run: Run) -> np.ndarray:
            rows = reader.result.numpy()
            scores = rows.view(np.float32)[:, 0]
            _require_finite("score", np.maximum(scores, -1e30))
            if logprobs is not None:
                run.logprobs = [TokenLogprob(token, np.nan, {}) for token in new[:unscored]]
                run.logprobs += read_logprobs(new[unscored:], rows, top)
            return np.concatenate([np.full(unscored, np.nan, np.float32), scores])

        return self._compute(new, first, reader, result)

    def start(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        sampling: Sampling | None = None,
        stop: Iterable[int] | None = None,
        *,
        logprobs: int | None = None,
        constraint: AnyConstraint | None = None,
    ) -> None:
        """As `generate`, but the tokens come from `Decoder.step`, beside other sequences'."""
        new, run = self._new_run("start", ids, max_tokens, sampling, stop, logprobs, constraint)

        def begin() -> None:
            self._decoder._started[self] = run
            self._begin(run, new)

        self._engine.call(begin)

    def generate(
        self,
        ids: Iterable[int],
        max_tokens: int | None = 64,
        sampling: Sampling | None = None,
        stop: Iterable[int] | None = None,
        *,
        logprobs: int | None = None,
        constraint: AnyConstraint | None = None,
    ) -> Iterator[int]:
        """Appends tokens, and yields new ones up to a stop token, which is the last.

        Args:
            ids: It may be empty, to go on from the tokens that are there.
            max_tokens: The most to generate. The context's end is a limit too, and with None the
                only one.
            sampling: By default greedy.
            stop: By default the model's stop tokens.
            logprobs: Fills the attribute of that name, with this many of the best tokens, 0 to 20.
            constraint: A `Constraint`, or a function from the tokens generated so far to bool
                [vocabulary], which says what may come next. Under drafts it also sees guesses.

        Raises:
            MetalRTError: From the loop, if the logits are not finite.
        """
        new, run = self._new_run("generate", ids, max_tokens, sampling, stop, logprobs, constraint)
        tokens = self._stream(run)
        next(tokens)
        self._engine.call(lambda: self._begin(run, new))
        return tokens

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, and ends any generating.

        A recurrent state cannot rewind, so the next call resumes from the last snapshot before.
        """
        self._usable("truncate")
        kept = count_of("truncate", "length", length, 0, self._request.shown)
        self._engine.call(lambda: self._engine.truncate(self._request, kept))

    def fork(self) -> "Sequence":
        """Another sequence with the same tokens, which is not generating. It takes another slot."""
        self._usable("fork")
        child = Sequence(self._decoder)
        try:
            self._engine.call(lambda: self._engine.fork(self._request, child._request))
            if error := child._request.run.error:
                raise error
            return child
        except BaseException:
            child.close()
            raise

    def close(self) -> None:
        """Gives its slot back, as dropping it does. What it computed stays in the prefix cache."""
        # The decoder's next call does the work, since a finaliser may call this at any moment.
        self._request.closed = True
        self._decoder._started.pop(self, None)

    def _awaits(self, run: Run) -> bool:
        """Whether the caller still wants this run's tokens."""
        over = run.released or run.status is Status.ENDED or self._request.closed
        return self._request.run is run and not over

    def _error(self) -> Exception:
        """Ends a run that has failed, and gives the exception to raise."""
        run = self._request.run
        error, run.error, run.released = run.error, None, True
        assert error is not None
        error.sequence = self  # type: ignore[attr-defined]
        return error

    def _usable(self, caller: str) -> None:
        if self._request.closed:
            raise ValueError(f"{caller}: the sequence is closed")
        if failure := self._request.failure:
            raise type(failure)(*failure.args)

    def _checked(self, caller: str, name: str, ids: Iterable[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, ids))
        except TypeError:
            raise TypeError(f"{caller}: {name} must be a list of ints, got {ids!r:.60}") from None
        limit = self._network.vocabulary
        if tokens and not 0 <= min(tokens) <= max(tokens) < limit:
            wrong = next(token for token in tokens if not 0 <= token < limit)
            raise ValueError(f"{caller}: {name} must be in 0..{limit - 1}, got {wrong}")
        return tokens

    def _checked_ids(self, caller: str, ids: Iterable[int]) -> list[int]:
        self._usable(caller)
        new = self._checked(caller, "ids", ids)
        length, context = self._request.shown, self._decoder.context
        if not new and not length:
            raise ValueError(f"{caller}: ids must hold a token, as the sequence has none")
        if length + len(new) > context:
            raise ValueError(
                f"{caller}: {len(new)} tokens after {length} overflow the context of {context}; "
                "ask for a larger `context`"
            )
        return new

    def _new_run(
        self,
        caller: str,
        ids: Iterable[int],
        max_tokens: int | None,
        sampling: Sampling | None,
        stop: Iterable[int] | None,
        logprobs: int | None,
        constraint: AnyConstraint | None,
    ) -> tuple[list[int], Run]:
        context, text = self._decoder.context, self._decoder._text
        limit = context if max_tokens is None else count_of(caller, "max_tokens", max_tokens, 0)
        sampling = GREEDY if sampling is None else sampling
        if not isinstance(sampling, Sampling):
            raise TypeError(f"{caller}: sampling must be a models.Sampling, got {sampling!r:.60}")
        self._checked(caller, "the tokens of logit_bias", sampling.logit_bias or ())
        stops = (
            text.stop_tokens() if stop is None else frozenset(self._checked(caller, "stop", stop))
        )
        top = None if logprobs is None else count_of(caller, "logprobs", logprobs, 0, MOST_TOP)
        new, given = self._checked_ids(caller, ids), self._request.shown
        matcher = None
        if constraint is not None:
            matcher = open_matcher(constraint, text.tokenizer, self._network.vocabulary, stops)
        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed)
        seed, first = (seed + 2**63) % 2**64 - 2**63, given + len(new)
        return new, Run(
            given, first, min(first + limit, context), sampling, seed, stops, top, matcher
        )

    def _begin(self, run: Run, ids: list[int]) -> None:
        self._engine.end(self._request)
        # Another thread's step may have shown more tokens since the arguments were checked.
        self._engine.scheduler.truncate(self._request, run.given)
        self._engine.scheduler.begin(self._request, run, ids)

    def _compute(
        self,
        ids: list[int],
        wanted: int,
        reader: Callable[[int, Buffer], None],
        result: Callable[[Run], np.ndarray],
    ) -> np.ndarray:
        request = self._request
        length = request.shown + len(ids)
        run = Run(request.shown, length, length, generates=False, reader=reader, wanted=wanted)

        def work() -> None:
            self._begin(run, ids)
            self._engine.compute(request)

        try:
            self._engine.call(work)
            if run.error:
                raise self._error()
            answer = result(run)
            request.shown, run.reader = length, None
            return answer
        except BaseException:
            if request.run is run:
                request.shown, run.released = run.given, True
            raise

    def _stream(self, run: Run) -> Iterator[int]:
        request, engine = self._request, self._engine

        def step() -> None:
            # While this thread waited for the decoder, another's step may have done the work.
            if request.shown == len(request.tokens) and run.status is not Status.FINISHED:
                engine.step()

        try:
            yield -1  # `generate` takes this, so that even a loop that never began is abandoned
            while self._awaits(run):
                finished = run.status is Status.FINISHED
                if request.shown < len(request.tokens):
                    request.shown += 1
                    yield request.tokens[request.shown - 1]
                elif not finished:
                    engine.call(step)
                elif run.error:
                    raise self._error()
                else:
                    break
        finally:
            run.released = True


def _require_finite(caller: str, values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise MetalRTError(
            f"{caller}: the model's logits are not finite; its weights may be damaged"
        )
