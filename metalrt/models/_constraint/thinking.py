"""Finds where a constraint starts to bind, in an answer that may begin with reasoning."""

from collections.abc import Sequence
from typing import NamedTuple

from metalrt.models._constraint.vocabulary import tokens_of
from metalrt.models._prefix import common_length
from metalrt.models._text import Tokenizer
from metalrt.models._text.parser import format_of, parser_for


class Stage(NamedTuple):
    """What may follow some tokens: the union of all three."""

    free: bool = False  # any token but a stop
    markup: Sequence[int] = ()  # these tokens
    start: int | None = None  # what the constraint allows after the tokens from this one on


class Thinking(NamedTuple):
    """The two forms of an answer, where the constraint binds at the dots.

    They are `opener`, free text, `closer`, `bridge`, perhaps one of `spaces`, ...; and, unless the
    opener is empty since the prompt held it, `direct`, ...
    """

    tokenizer: Tokenizer
    opener: list[int]
    closer: bytes
    bridge: list[int]
    spaces: list[int]
    direct: list[int]

    @classmethod
    def after(cls, tokenizer: Tokenizer, prompt: Sequence[int], header: bool) -> "Thinking | None":
        """None if the model does not reason, or the prompt has ended its reasoning."""
        form, parser = format_of(tokenizer), parser_for(tokenizer, prompt)
        if form.thinking is None or not (parser.thinking or parser.may_think):
            return None
        opener, closer = form.thinking
        opening = [] if parser.thinking else tokens_of(tokenizer, opener)
        if not form.channels:
            spaces = [tokens_of(tokenizer, space)[-1] for space in ("\n", "\n\n")]
            return cls(tokenizer, opening, closer.encode(), [], spaces, [])
        end, start, final = closer.partition("<|start|>assistant")
        direct = tokens_of(tokenizer, final) if header else []
        return cls(
            tokenizer, opening, end.encode(), tokens_of(tokenizer, start) + direct, [], direct
        )

    def text_before(self, tokens: list[int], end: int) -> bytes:
        """The end of the reasoning, and enough of it to hold the closer."""
        first = max(len(self.opener), end - len(self.closer))
        return b"".join(map(self.tokenizer._token_bytes, tokens[first:end]))


class Stages:
    """Follows one answer through its reasoning."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        # The tokens, and the length at which their reasoning closes. They change in one step.
        self._known: tuple[list[int], int | None] = [], None

    def follow(self, tokens: list[int]) -> None:
        """Searches the tokens that are new for the closer, in their text as the parser does."""
        thinking, (old, closed) = self._thinking, self._known
        kept = common_length(old, tokens)
        if closed is None or closed > kept:
            ends = range(kept + 1, len(tokens) + 1)
            closing = (end for end in ends if thinking.closer in thinking.text_before(tokens, end))
            closed = next(closing, None)
        self._known = tokens, closed

    def at(self, length: int) -> Stage:
        """The stage after the first `length` of those tokens."""
        thinking, (tokens, closed) = self._thinking, self._known
        opening = _expected(thinking.opener, tokens, 0, length)
        if opening == []:
            if closed is None or length < closed:
                # In a closer of several tokens, the last must not bring text of its own.
                if thinking.text_before(tokens, length).endswith(thinking.closer[:-1]):
                    return Stage(
                        markup=tokens_of(thinking.tokenizer, thinking.closer[-1:].decode())
                    )
                return Stage(free=True)
            first, lead, spaces = closed, thinking.bridge, thinking.spaces
        else:
            first, lead, spaces = 0, thinking.direct, []
        markup, start = opening or [], first + len(lead)
        if (leading := _expected(lead, tokens, first, length)) != []:
            return Stage(markup=markup + (leading or []))
        if length == start:
            return Stage(markup=markup + spaces, start=start)
        return Stage(markup=markup, start=start + (tokens[start] in spaces))


def _expected(fixed: list[int], tokens: list[int], first: int, end: int) -> list[int] | None:
    """The next of some fixed tokens, begun at `first`: [] after them all, None if they differ."""
    written = tokens[first : min(end, first + len(fixed))]
    return fixed[len(written) :][:1] if written == fixed[: len(written)] else None
