"""Text to tokens and back, whichever container the vocabulary came in."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import tokenizers

    from metalrt.models._text.template import ChatTemplates

# This goes inside each control token that is only text. The library looks for control tokens before
# it normalises, and so misses those; a normaliser then takes it out again. No filter of a template
# changes digits.
_MARK = "9084716253374150826104735"


class Tokenizer:
    """A checkpoint's vocabulary and chat template. Get one from `load_tokenizer` or a model.

    Attributes:
        stop_tokens: The tokens that end an answer, in ascending order.
    """

    def __init__(
        self,
        backend: "tokenizers.Tokenizer",
        templates: "ChatTemplates",
        stop_tokens: Iterable[int],
    ) -> None:
        from tokenizers import AddedToken, normalizers

        controls = [token for token in backend.get_added_tokens_decoder().values() if token.special]
        backend.add_special_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in controls
                if t.normalized
            ]
        )
        unmark, rest = normalizers.Replace(_MARK, ""), backend.normalizer
        backend.normalizer = unmark if rest is None else normalizers.Sequence([unmark, rest])
        self._backend = backend
        self._templates = templates
        self._has_template = bool(templates.sources)
        self._control_starts = _first_characters(token.content for token in controls)
        self.stop_tokens = tuple(sorted(set(stop_tokens)))

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The tokens of `text`, with none added. Control tokens in it are text unless `special`."""
        if not isinstance(text, str):
            raise TypeError(f"encode: text must be a str, got {type(text).__name__}")
        return self._encode(text if special else self._as_text(text))

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some tokens, control tokens included. Padding of the vocabulary has none."""
        try:
            return self._text_of([operator.index(token) for token in ids])
        except OverflowError:
            raise ValueError("decode: a token must be from 0 to 2**32 - 1") from None

    def chat(self, messages: Sequence[Mapping[str, object]], **variables: object) -> list[int]:
        """The tokens of a conversation in the chat template, up to the start of the next answer.

        `variables`, such as `tools` and `enable_thinking`, go to the template. Control tokens in
        them and in the messages are text.
        """
        return self._encode(self._templates.render(messages, variables, self._as_text))

    def _document(self, text: str) -> list[int]:
        """As `encode`, with what the model saw at the start of a document, such as Llama's BOS."""
        return self._encode(self._as_text(text), framed=True)

    def _stream(self) -> "TextStream":
        return TextStream(self)

    def _as_text(self, text: str) -> str:
        return self._control_starts.sub(rf"\g<0>{_MARK}", text)

    def _encode(self, text: str, framed: bool = False) -> list[int]:
        text.encode()  # names a lone surrogate, which the library would take for a wrong type
        return list(self._backend.encode(text, add_special_tokens=framed).ids)

    def _text_of(self, ids: list[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))


def _first_characters(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each of the words, even where they overlap."""
    endings = defaultdict(list)
    for word in words:
        endings[re.escape(word[0])].append(re.escape(word[1:]))
    choices = (f"{first}(?={'|'.join(rests)})" for first, rests in endings.items())
    return re.compile("|".join(choices) or "(?!)")


class TextStream:
    """Turns tokens into text as they come, in whole characters.

    A token's text can depend on the one before, so each is decoded after those last shown. The
    library's own stream does the same, but raises on some bytes that are not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._text_of = tokenizer._text_of
        self._shown: list[int] = []
        self._shown_length = 0
        self._held: list[int] = []

    def push(self, token: int) -> str:
        """The new text, which is empty while a character is incomplete."""
        self._held.append(token)
        text = self.finish()
        if not text or text[-1] == "\N{REPLACEMENT CHARACTER}":
            return ""
        self._shown, self._held = self._held, []
        self._shown_length = len(self._text_of(self._shown))
        return text

    def finish(self) -> str:
        """What is held back, with U+FFFD for a character that was cut short."""
        return self._text_of(self._shown + self._held)[self._shown_length :]
