"""Streams answers from a model, and keeps what the next turn of a chat can resume from."""

import dataclasses
import sys
import threading
import time

from metalrt import models

_PIECE = 1024  # tokens of a prompt between two reports of progress


def note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr, flush=True)


def _progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


@dataclasses.dataclass
class Answerer:
    """Prints answers on standard output, and how each went on standard error.

    Attributes:
        resumes: Whether there will be further turns. Their cache takes a second slot.
        interrupted: Ends the answer at the next token, where the decoder is in a known state.
    """

    model: models.Model
    tokenizer: models.Tokenizer
    sampling: models.Sampling
    context: int
    max_tokens: int | None
    draft: str | None
    resumes: bool

    def __post_init__(self) -> None:
        self.interrupted = threading.Event()
        self._decoder = self.model.decoder(
            sequences=1 + self.resumes, context=self.context, draft=self.draft
        )
        self._kept: list[models.Sequence] = []

    def answer(self, prompt: list[int], lasting: int | None = None) -> str:
        """`lasting` counts the tokens, short of all, that should begin the next prompt too.

        Templates rewrite what follows: Qwen's drops the thinking of earlier answers. A recurrent
        state cannot rewind, so a fork stays at that point, in case the answer's own is no use.
        """
        started = time.perf_counter()
        lead = (len(prompt) - 1) // _PIECE * _PIECE if lasting is None else lasting
        sequence = self._resume(prompt[:lead])
        cached = len(sequence.tokens)
        for start in range(cached, lead, _PIECE):
            if start > cached:
                _progress(f"[reading the prompt: {start} of {len(prompt)} tokens]")
            sequence.feed(prompt[start : min(start + _PIECE, lead)])
            _progress("")
            if self.interrupted.is_set():
                note("interrupted")
                return ""
        if lasting is not None:
            self._kept.append(sequence.fork())

        before = self._speculation()
        text, times = self._stream(sequence, prompt[lead:])
        reused = f" ({cached} cached)" if cached else ""
        rate = (len(prompt) - cached) / (times[0] - started)
        report = f"prompt: {len(prompt)} tokens{reused}, {rate:.0f} tokens/s"
        report += f"; answer: {len(times)} tokens"
        if len(times) > 1:
            report += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
        rounds, drafted, accepted = (
            n - m for n, m in zip(self._speculation(), before, strict=True)
        )
        if self.draft and rounds:
            report += f"; drafts: {accepted} of {drafted} accepted, {accepted / rounds:.2f} a round"
        note(report)
        if sequence.tokens[-1] not in self.model._stop_tokens:
            note(self._why_cut(len(times)))
        return text

    def _resume(self, tokens: list[int]) -> models.Sequence:
        """The kept sequence that holds the longest prefix of `tokens`, or else a new one."""
        usable = [s for s in self._kept if s.tokens == tokens[: len(s.tokens)]]
        best = max(usable, key=lambda sequence: len(sequence.tokens), default=None)
        for sequence in self._kept:
            if sequence is not best:
                sequence.close()
        self._kept = [self._decoder.sequence() if best is None else best]
        return self._kept[0]

    def _stream(self, sequence: models.Sequence, tokens: list[int]) -> tuple[str, list[float]]:
        """Prints the answer, and returns it with the time at which each token came."""
        stream, text, times = self.tokenizer.stream(), "", []
        for token in sequence.generate(tokens, self.max_tokens, self.sampling):
            times.append(time.perf_counter())
            if token not in self.model._stop_tokens:
                print(piece := stream.push(token), end="", flush=True)
                text += piece
            if self.interrupted.is_set():
                break
        print(stream.finish(), flush=True)
        return text + stream.finish(), times

    def _speculation(self) -> tuple[int, int, int]:
        stats = self._decoder.stats
        return stats.rounds, stats.drafted, stats.accepted

    def _why_cut(self, count: int) -> str:
        if self.interrupted.is_set():
            return "interrupted"
        if count == self.max_tokens:
            return f"stopped at --max-tokens {count}"
        return f"the context of {self.context} tokens ran out; see --context"
