"""Prints an answer on standard output, and its reasoning and how it went on standard error."""

import sys
import threading

from metalrt import models
from metalrt._cli import compiling
from metalrt._cli.terminal import note, visible

_PATIENCE = 0.5  # seconds between two reports of progress


class _Progress:
    """Shows on a terminal how far the compiler has got, or the prompt, until `stop`."""

    def __init__(self, answer: models.Answer) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=[answer], daemon=True)
        self._thread.start()

    def _watch(self, answer: models.Answer) -> None:
        line = ""
        while sys.stderr.isatty() and not self._stopped.wait(_PATIENCE):
            reading = f"reading the prompt: {answer.progress:.0%}" if answer.progress else ""
            if status := compiling.status() or reading:
                line = f"[{status}]"
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        if line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()


def _write(text: str, reasoning: bool) -> None:
    stream = sys.stderr if reasoning else sys.stdout
    if stream.isatty():
        text = f"\x1b[2m{visible(text)}\x1b[22m" if reasoning else visible(text)  # dim
    print(text, end="", file=stream, flush=True)


def show(answer: models.Answer, max_tokens: int | None) -> None:
    """`max_tokens` is the limit that the user gave, if any."""
    started, first, untimed = compiling.clock(), 0.0, 0
    progress, reasoning = _Progress(answer), False
    try:
        for kind, text in answer.parts():
            if not first:
                first, untimed = compiling.clock(), answer.generated_tokens
                progress.stop()
            if reasoning and kind == "content":
                print("\n", file=sys.stderr, flush=True)
            _write(text, reasoning := kind == "reasoning")
    finally:
        ended = compiling.clock()
        progress.stop()
        answer.close()
    print(file=sys.stderr if reasoning else sys.stdout, flush=True)
    note(_report(answer, (first or ended) - started, ended - first, untimed))
    if answer.finish_reason == "length":
        length = answer.prompt_tokens + answer.generated_tokens
        if answer.generated_tokens == max_tokens:
            note(f"stopped at --max-tokens {max_tokens}")
        else:
            note(f"the context of {length} tokens ran out; see --context")


def _report(answer: models.Answer, reading: float, writing: float, untimed: int) -> str:
    """`untimed` tokens came with the first text, at the end of the `reading` seconds."""
    prompt, cached, count = answer.prompt_tokens, answer.cached_tokens, answer.generated_tokens
    report = f"prompt: {prompt} tokens" + (f" ({cached} cached)" if cached else "")
    report += f", {(prompt - cached) / reading:.0f} tokens/s; answer: {count} tokens"
    if 0 < untimed < count:
        report += f", {(count - untimed) / writing:.1f} tokens/s"
    if (stats := answer.stats).drafted:
        report += f"; drafts: {stats.accepted} of {stats.drafted} accepted"
        report += f", {stats.accepted / stats.rounds:.2f} a round"
    return report
