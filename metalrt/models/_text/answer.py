"""One answer of `Model.generate`: its text as it streams, and how it went."""

import dataclasses
import itertools
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Literal

from metalrt._types import constructor_shows
from metalrt.models._text.formats import Tool, ToolCall
from metalrt.models._text.parser import Reasoning, parser_for
from metalrt.models._text.prompts import Prompt
from metalrt.models._text.stream import TextStream

if TYPE_CHECKING:
    from metalrt.models._decoding.engine import Stats
    from metalrt.models._decoding.request import FinishReason
    from metalrt.models._decoding.sequence import Sequence


@constructor_shows()
class Answer(Iterator[str]):
    """An iterator of text, from `Model.generate`. Closing or dropping it ends the answer.

    Attributes:
        finish_reason: None until it ends. Then "stop" for a stop token, a stop string, a complete
            constraint or `close`; "length" for `max_tokens` or the context's end; or "error".
        prompt_tokens: The prompt's length.
        cached_tokens: How many of those came from the prefix cache.
        generated_tokens: The tokens so far, with the stop token.
    """

    def __init__(
        self,
        _prompt: Prompt,
        _tools: list[Tool],
        _sequence: "Sequence",
        _tokens: Iterator[int],
        _stop_tokens: Container[int],
        _stream: TextStream,
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.prompt_tokens, self.cached_tokens, self.generated_tokens = len(_prompt.ids), 0, 0
        self._prompt, self._tools, self._stop_tokens = _prompt, _tools, _stop_tokens
        self._sequence: Sequence | None = _sequence
        self._tokens, self._stream = _tokens, _stream
        self._pieces: list[str] = []
        self._before = self._after = dataclasses.replace(_sequence._decoder.stats)

    def __next__(self) -> str:
        text = ""
        try:
            while not text and (sequence := self._sequence):
                token = next(self._tokens, None)
                self.cached_tokens = sequence.cached_tokens
                self.generated_tokens += token is not None
                if token is not None and token not in self._stop_tokens:
                    text = self._stream.push(token)
                if token is None or self._stream.stopped:
                    text += self._stream.finish()
                    self._end(None if self._stream.stopped else sequence.finish_reason)
        except BaseException as error:
            self._end("error" if isinstance(error, Exception) else None)
            raise
        if not text:
            raise StopIteration
        self._pieces.append(text)
        return text

    def parts(self) -> Iterator[tuple[Literal["reasoning", "content"], str]]:
        """Streams the answer without its markup, as pairs of a kind and a text.

        Use it in place of iterating over the answer. Tool calls are only in `message`.
        """
        parser = parser_for(self._prompt.tokenizer, self._prompt.ids, self._tools)
        for text in itertools.chain(["".join(self._pieces)], self, [None]):
            for part in parser.finish() if text is None else parser.push(text):
                if not isinstance(part, ToolCall):
                    yield "reasoning" if isinstance(part, Reasoning) else "content", part.text

    def close(self) -> None:
        """Ends the answer. What was computed stays in the prefix cache."""
        self._end(None)

    @property
    def message(self) -> dict[str, object]:
        """The text so far as a chat's next message, with any reasoning and tool calls apart.

        It has `role` and `content`, and `reasoning_content` and `tool_calls` if there are any.
        """
        parser = parser_for(self._prompt.tokenizer, self._prompt.ids, self._tools)
        parser.push("".join(self._pieces))
        parser.finish()
        return parser.message()

    @property
    def progress(self) -> float:
        """The share of the prompt that has been computed. Another thread may watch it."""
        sequence = self._sequence
        return min(sequence._progress / self.prompt_tokens, 1) if sequence else 1

    @property
    def stats(self) -> "Stats":
        """The `rounds` of its decoder while it ran, and the tokens `drafted` and `accepted`."""
        now = self._sequence._decoder.stats if self._sequence else self._after
        return type(now)(**{name: n - getattr(self._before, name) for name, n in vars(now).items()})

    def _end(self, reason: "FinishReason | None") -> None:
        """Lets go of the decoder too, which may have been replaced by a larger one."""
        if sequence := self._sequence:
            sequence.close()
            self._after = dataclasses.replace(sequence._decoder.stats)
            self.finish_reason, self._sequence, self._tokens = reason or "stop", None, iter(())
