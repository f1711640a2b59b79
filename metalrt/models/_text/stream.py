"""The streaming detokeniser: from tokens to bytes, and on to text that ends at a stop string."""

import codecs
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from metalrt.models._prefix import start_of_overlap

if TYPE_CHECKING:
    import tokenizers

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells each unprintable byte as a character from U+0100 on, as GPT-2 did.
_PRINTABLE = (*range(33, 127), *range(161, 173), *range(174, 256))
_BYTES = {chr(byte): bytes([byte]) for byte in _PRINTABLE} | {
    chr(256 + i): bytes([byte]) for i, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class TokenBytes(dict[int, bytes]):
    """The bytes of each token, worked out on first use. An id with no token has none.

    Attributes:
        space_prefix: Whether encoding puts a space before a text, as SentencePiece does.
    """

    def __init__(self, backend: "tokenizers.Tokenizer", unused: Iterable[int]) -> None:
        super().__init__(dict.fromkeys(unused, b""))
        self._spelling = backend.model.id_to_token
        self._join: Callable[[list[str]], str] = (
            " ".join if backend.decoder is None else backend.decoder.decode
        )
        self._byte_level = self._join(["\xc3", "\xa9"]) == "\xe9"
        self._byte_tokens = self._join(["<0x41>"]) == "A"
        self.space_prefix = self._join([f"{SPACE}a"]) == "a"
        for token, added in backend.get_added_tokens_decoder().items():
            plain = added.special or self._byte_level
            spelling = added.content if plain else backend.id_to_token(token) or ""
            self.setdefault(token, spelling.encode() if plain else self._spell(spelling))

    def __missing__(self, token: int) -> bytes:
        if not 0 <= token < 2**32:
            raise ValueError(f"a token must be from 0 to 2**32 - 1, got {token}")
        if (spelling := self._spelling(token)) is None:
            return b""
        return self.setdefault(token, self._spell(spelling))

    def _spell(self, spelling: str) -> bytes:
        if self._byte_level:
            return b"".join(_BYTES.get(letter) or letter.encode() for letter in spelling)
        if self._byte_tokens and (byte := _BYTE_TOKEN.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # After another token, since a decoder treats the first one differently.
        return self._join(["a", spelling])[1:].encode()


class TextStream:
    """Turns tokens into text as they come, from `Tokenizer.stream`.

    Attributes:
        stopped: The stop string that ended the text, or None.
    """

    def __init__(self, _bytes: TokenBytes, _stop: str | Iterable[str], _first: bool) -> None:
        stops = list(_stop) if isinstance(_stop, list | tuple | set | frozenset) else [_stop]
        self._stops = [stop for stop in stops if isinstance(stop, str)]
        if len(self._stops) < len(stops):
            raise TypeError(f"stop must be a list of strings, got {_stop!r:.60}")
        if "" in self._stops:
            raise ValueError("a stop string must not be empty")
        self._bytes, self._strips = _bytes, _first and _bytes.space_prefix
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped: str | None = None

    def push(self, token: int) -> str:
        """The new text. It holds back part of a character, and what may begin a stop string."""
        data = self._bytes[token]
        if self._strips and data:
            data, self._strips = data.removeprefix(b" "), False
        return self._release(self._utf8.decode(data))

    def finish(self) -> str:
        """What was held back, with U+FFFD for a character that was cut short."""
        text = self._release(self._utf8.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        if self.stopped is not None:
            return ""
        if not self._stops:
            return new
        text = self._held + new
        # The one that ends first wins, so that it does not matter how tokens cut the text.
        found = [(at + len(s), at, s) for s in self._stops if (at := text.find(s)) >= 0]
        if found:
            _, end, self.stopped = min(found)
            self._held = ""
        else:
            end = start_of_overlap(text, self._stops)
            self._held = text[end:]
        return text[:end]
