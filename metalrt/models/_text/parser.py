"""Splits an answer into reasoning, content and tool calls, as it streams."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from metalrt.models._prefix import start_of_overlap
from metalrt.models._text.formats import (
    AnswerFormat,
    CallFormat,
    Tool,
    ToolCall,
    answer_format,
    schemas_of,
)

if TYPE_CHECKING:
    from metalrt.models._text.tokenizer import Tokenizer

_HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Part = Reasoning | Content | ToolCall


def text_of(parts: Sequence[Part], kind: type[Reasoning | Content]) -> str:
    return "".join(part.text for part in parts if isinstance(part, kind))


def _may_begin(text: str, beginnings: Sequence[str]) -> bool:
    """Whether the text starts with one of them after white space, or still could."""
    text = text.lstrip()
    return any(word.startswith(text[: len(word)]) for word in beginnings)


class AnswerParser:
    """Parses one answer. Its parts are the same however the text is cut into pieces.

    Text is held back while it could be the start of a marker, and a call until it is whole, since
    a malformed call must come back as text. Newlines beside markers belong to the markup.

    Args:
        prompt: The end of the prompt's text, which may have opened the reasoning.
        tools: Their schemas give arguments their types. With none, a call is only text.

    Attributes:
        thinking: Whether the text so far ends inside the reasoning.
    """

    def __init__(self, form: AnswerFormat, prompt: str, tools: Sequence[Tool] = ()) -> None:
        self._form, self._schemas = form, schemas_of(tools)
        self._calls = form.calls if tools else None
        self._open, self._close = form.thinking or ("", "")
        self._padding = "" if form.channels else "\n"
        self._held, self._ended = "", False
        self._parts: list[Part] = []
        self.thinking = bool(self._open) and prompt.rstrip().endswith(self._open)
        self._after_marker = self.thinking
        if form.channels:
            self._close = "<|end|>"
            self._at_start = prompt.endswith("<|start|>assistant")
        else:
            closed = bool(self._close) and prompt.rstrip().endswith(self._close)
            self._at_start = not self.thinking and not closed

    @property
    def may_think(self) -> bool:
        """Whether the model could yet open its reasoning, as it has written nothing else."""
        return self._at_start and bool(self._open)

    def push(self, text: str) -> list[Part]:
        """Takes the next piece of the answer, and returns the parts that it completes."""
        self._held += text
        known = len(self._parts)
        while self._held and (self._start() if self._at_start else self._body()):
            pass
        return self._parts[known:]

    def finish(self) -> list[Part]:
        """Ends the answer, and returns what was held back."""
        self._ended = True
        return self.push("")

    def message(self) -> dict[str, object]:
        """The parts so far, as a message for the history of a chat."""
        parts = self._parts
        calls = [part for part in parts if isinstance(part, ToolCall)]
        return self._form.message(text_of(parts, Content), text_of(parts, Reasoning), calls)

    # Each of the methods below consumes some held text, or returns False to wait for more.

    def _start(self) -> bool:
        """Reads what can only open an answer: the reasoning, a header, or an unmarked call."""
        if self._form.channels:
            return self._header()
        text, calls = self._held.lstrip(), self._calls
        if self._open and text.startswith(self._open):
            self._enter(text[len(self._open) :], thinking=True)
            return True
        if self._open and self._open.startswith(text) and not self._ended:
            return False
        if calls and not calls.opener and not self._call(calls):
            return False
        self._at_start = False
        return True

    def _header(self) -> bool:
        """Reads the header of one of gpt-oss's messages, which names a channel or a tool."""
        header, marker, rest = self._held.partition("<|message|>")
        if not _may_begin(header, _HEADER_STARTS):
            self._enter(self._held, thinking=False)
        elif (marker or self._ended) and re.search(r"\bto=(?!assistant)", header):
            if self._calls and not self._call(self._calls):
                return False
            self._enter(self._held, thinking=False)
        elif marker:
            self._enter(rest, thinking="<|channel|>analysis" in header)
        return not self._at_start

    def _body(self) -> bool:
        """Reads text up to the next marker, and then that marker."""
        opener = self._calls.opener if self._calls else ""
        close = self._close if self.thinking or self._form.reserved else ""
        reopen = self._open if self._form.reserved else ""
        markers, text = [marker for marker in (opener, close, reopen) if marker], self._held
        found = [(text.index(marker), marker) for marker in markers if marker in text]
        if not found:
            if markers and not self._ended:
                text = text[: start_of_overlap(text, markers)].rstrip(self._padding)
            self._show(len(text))
            return False
        at, marker = min(found)
        self._show(len(text[:at].rstrip(self._padding)))
        if marker != opener:
            self._enter(text[at + len(marker) :], thinking=marker == reopen)
            self._at_start = self._form.channels and marker == close
            return True
        assert self._calls
        if self.thinking and close in text:  # the model only thought about a call
            self._show(self._held.index(marker) + len(marker))
            return True
        return self._call(self._calls)

    def _call(self, calls: CallFormat) -> bool:
        """Reads the call that the held text begins with, or else shows its opener as text."""
        start = self._held.index(calls.opener) + len(calls.opener)
        text = self._held[start:]
        if _may_begin(text, calls.begins):
            if not self._ended and (self.thinking or not calls.closer):
                return False
            # An argument may hold the closer, so each place where that stands is tried.
            for end in re.finditer(re.escape(calls.closer) or r"\Z", text):
                with contextlib.suppress(ValueError, RecursionError):
                    self._parts.append(calls.read(text[: end.start()], self._schemas))
                    self._enter(text[end.end() :], thinking=False)
                    return True
            if not self._ended:
                return False
        self._show(start)
        return True

    def _enter(self, rest: str, thinking: bool) -> None:
        self._held, self.thinking = rest, thinking
        self._after_marker, self._at_start = True, False

    def _show(self, length: int) -> None:
        text, self._held = self._held[:length], self._held[length:]
        if text := text.lstrip(self._padding) if self._after_marker else text:
            self._parts.append(Reasoning(text) if self.thinking else Content(text))
            self._after_marker = False


def split_reasoning(form: AnswerFormat, text: str) -> dict[str, object]:
    """The fields of an earlier answer that was kept as it was written, or none if it is plain."""
    opener, closer = form.thinking or ("", "")
    if not closer or ("<|message|>" if form.channels else closer) not in text:
        return {}
    opened = "" if text.lstrip().startswith(opener) else opener  # by its prompt
    parser = AnswerParser(form, "<|start|>assistant" if form.channels else opened)
    parser.push(text)
    parser.finish()
    return parser.message()


def format_of(tokenizer: "Tokenizer") -> AnswerFormat:
    """The markup that a checkpoint's chat templates show."""
    return answer_format("".join(tokenizer._templates.sources.values()))


def parser_for(
    tokenizer: "Tokenizer", prompt: Sequence[int], tools: Sequence[Tool] = ()
) -> AnswerParser:
    """A parser for the answer that follows the tokens of a chat."""
    return AnswerParser(format_of(tokenizer), tokenizer.decode(prompt[-32:]), tools)
