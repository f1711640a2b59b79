"""A conversation on the terminal."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Mapping

from metalrt._cli.answers import Answerer, note

Message = dict[str, str]

_KEYS = "Ctrl-C stops an answer, and Ctrl-D ends the chat"


class Chat:
    """The messages so far. `variables` go to the chat template."""

    def __init__(
        self, answerer: Answerer, opening: list[Message], variables: Mapping[str, object]
    ) -> None:
        self._answerer, self._opening, self._variables = answerer, opening, variables
        self._turns: list[Message] = []

    def say(self, text: str) -> None:
        """Prints the answer. After a ValueError the conversation is as it was."""
        turns = self._fitting([*self._turns, {"role": "user", "content": text}])
        prompt = self._tokens(turns)
        history = self._tokens(turns, add_generation_prompt=False)
        same = [ours == theirs for ours, theirs in zip(prompt[:-1], history, strict=False)]
        answer = self._answerer.answer(prompt, lasting=[*same, False].index(False))
        self._turns = [*turns, {"role": "assistant", "content": answer}]

    def _tokens(self, turns: list[Message], **variables: object) -> list[int]:
        return self._answerer.tokenizer.chat(self._opening + turns, **self._variables, **variables)

    def _fitting(self, turns: list[Message]) -> list[Message]:
        """Forgetting costs the whole cache, so it makes room for many turns at once."""
        context = self._answerer.context
        if len(self._tokens(turns)) < context - context // 8:
            return turns
        check_room(len(self._tokens(turns[-1:])), context)
        first = 0
        while first < len(turns) - 1 and len(self._tokens(turns[first:])) > context // 2:
            first += 2
        if first:
            note(f"the context of {context} tokens is full; earliest turns dropped: {first // 2}")
        return turns[first:]


def check_room(length: int, context: int) -> None:
    if length >= context:
        raise ValueError(
            f"a prompt of {length} tokens leaves no room in a context of {context}; see --context"
        )


@contextlib.contextmanager
def _ctrl_c_sets(event: threading.Event) -> Iterator[None]:
    """Only a second Ctrl-C raises KeyboardInterrupt."""

    def handle(*_: object) -> None:
        event.set()
        signal.signal(signal.SIGINT, usual)

    event.clear()
    usual = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _read_line() -> str:
    """Ctrl-C abandons the line. The marker stays out of standard output when that is a file."""
    print(file=sys.stderr)
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)
        return input()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        note(_KEYS)
        return ""


def converse(chat: Chat, interrupted: threading.Event) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)
    note(_KEYS)
    while True:
        try:
            if text := _read_line().strip():
                with _ctrl_c_sets(interrupted):
                    chat.say(text)
        except EOFError:
            print(file=sys.stderr)
            return
        except ValueError as error:
            print(f"metalrt: {error}", file=sys.stderr)
