"""A tokenizer's vocabulary as llguidance takes it, whichever container it came in."""

import json
import re
import threading
import weakref

from metalrt.models._text import Tokenizer
from metalrt.models._text.controls import any_of

_TAG = re.compile(rb"<\S+>")
_MARKER = b"\xff"  # starts the bytes of a token that llguidance never matches as text
# Classes of tokens that llguidance allows all at once where it can: white space, and the characters
# of a JSON string up to some length. Its own have too few lengths for a short `maxLength`.
_LENGTHS = (2, 4, 6, 8, 10, 14, 30, "")
_SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in _LENGTHS)]

_built: weakref.WeakKeyDictionary[Tokenizer, "Vocabulary"] = weakref.WeakKeyDictionary()
_building = threading.Lock()


def _is_markup(tokenizer: Tokenizer, word: str) -> bool:
    """Whether an added token is a control token, or an unmarked one such as `<think>`."""
    token = tokenizer._added[word]
    return token in tokenizer._controls or bool(_TAG.fullmatch(tokenizer._token_bytes(token)))


def _split(tokenizer: Tokenizer, text: str) -> list[str | int]:
    """The text's markup as tokens, between its plain parts."""
    added = tokenizer._added.items()
    present = {word: token for word, token in added if word in text and _is_markup(tokenizer, word)}
    return [present.get(part, part) for part in re.split(f"({any_of(present)})", text) if part]


def literal(tokenizer: Tokenizer, text: str) -> str:
    """Lark for a fixed text, in which the spelling of a control token stands for that token."""
    parts = _split(tokenizer, text)
    quoted = (
        json.dumps(p, ensure_ascii=False) if isinstance(p, str) else f"<[{p}]>" for p in parts
    )
    return " ".join(quoted)


def tokens_of(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of such a text, in the middle of a document."""
    parts = _split(tokenizer, text)
    return [t for p in parts for t in (tokenizer._encode_text(p) if isinstance(p, str) else [p])]


class Vocabulary:
    """The trie of a model's tokens, which takes about a second to build.

    The trie has one more token than the model, which stands for the end of the text. So stop
    tokens, which differ from run to run, are no part of it.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.size = size
        added = tokenizer._added.items()
        self.markup = frozenset(t for word, t in added if t < size and _is_markup(tokenizer, word))
        self.tokens = list(map(tokenizer._token_bytes, range(size)))
        for token in self.markup:
            self.tokens[token] = _MARKER + self.tokens[token]
        self.eos_token_id = self.bos_token_id = None
        # The collector cannot see references that the trie holds, so none may lead back to it.
        self._tokenizer = weakref.proxy(tokenizer)
        self.trie = LLTokenizer(TokenizerWrapper(weakref.proxy(self)), slices=_SLICES)

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int) -> "Vocabulary":
        with _building:
            if tokenizer not in _built or _built[tokenizer].size != size:
                _built[tokenizer] = cls(tokenizer, size)
            return _built[tokenizer]

    def __call__(self, text: str) -> list[int]:
        """Tokenises text that a grammar forces, so that the model sees its usual tokens.

        They must spell it exactly, which a normaliser or a token of markup would undo.
        """
        usual: list[int] = self._tokenizer._encode_text(text)
        spelling = b"".join(self.tokens[token] for token in usual if token < self.size)
        return usual if spelling == text.encode() else self.trie.greedy_tokenize(text)
