"""From what a caller asks to the tokens of a prompt."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from metalrt.models._text.messages import check_variables
from metalrt.models._text.stream import TextStream
from metalrt.models._text.tokenizer import Tokenizer

_PIECE = 1 << 16  # characters


class TooLong(ValueError):
    """A prompt has more `tokens` than its `limit`. Far beyond that, the count is an estimate."""

    def __init__(self, tokens: int, limit: int, about: str = "") -> None:
        super().__init__(
            f"a prompt of {about}{tokens} tokens leaves no room in a context of {limit + 1}"
        )
        self.tokens, self.limit = tokens, limit


class Prompt(NamedTuple):
    """A prompt's tokens, and whether the answer `continues` its text or begins a new one."""

    tokenizer: Tokenizer
    ids: list[int]
    continues: bool

    def stream(self, stop: str | Iterable[str] = ()) -> TextStream:
        return TextStream(self.tokenizer._bytes, stop, not self.continues)


def prepare(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Mapping[str, object]],
    variables: Mapping[str, object] = {},
    *,
    limit: int | None = None,
    raw: bool = False,
) -> Prompt:
    """A string is a user's message, unless `raw` or the lack of a template makes it a document."""
    if isinstance(prompt, str) and (raw or tokenizer.chat_template is None):
        check_variables(variables, ())
        return Prompt(tokenizer, _encode(tokenizer, [prompt], tokenizer._bos, limit), True)
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    parts = tokenizer._templates.render(messages, variables)
    ids = _encode(tokenizer, parts, tokenizer._chat_bos, limit)
    return Prompt(tokenizer, ids, bool(variables.get("continue_final_message")))


def spelt_out(tokenizer: Tokenizer, text: str, limit: int) -> list[int]:
    """The tokens of a document whose writer means the control tokens in it."""
    return _encode(tokenizer, tokenizer._finder.split_all(text), tokenizer._bos, limit)


def _encode(tokenizer: Tokenizer, parts: list[str], bos: list[int], limit: int | None) -> list[int]:
    if limit is None:
        return tokenizer._encode(parts, bos)
    # Encoding takes 270 bytes a character, so a text that looks far too long is first counted in
    # pieces. A cut changes the count by a token or two, which the margin covers many times over.
    length, count, seen = sum(map(len, parts)), 0, 0
    if length > 8 * limit + _PIECE:
        for piece in (x[at : at + _PIECE] for x in parts[::2] for at in range(0, len(x), _PIECE)):
            count, seen = count + len(tokenizer._remembered(piece, False)), seen + len(piece)
            if count > 2 * limit + 1024:
                raise TooLong(count * length // seen, limit, "about ")
    ids = tokenizer._encode(parts, bos)
    if len(ids) > limit:
        raise TooLong(len(ids), limit)
    return ids
