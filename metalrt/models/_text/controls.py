"""Control tokens, such as `<|im_end|>`: which ones end an answer, and how templates mark theirs.

A template may cut, join and rewrite what a user typed, so no escape of that text is safe. Instead
the control tokens in the template's own source are marked, and only marked ones become tokens.
The marks are lone surrogates, which no valid text holds.
"""

import re
from collections.abc import Callable, Container, Iterable
from typing import TypeVar

_T = TypeVar("_T")

_MARK = "\ud800"  # on both sides of a control token
_ROLE_MARK = "\ud801"  # before a `<|` that the template completes with a message's role
_ROLE = re.compile(r"<\|(system|developer|user|assistant|model|tool|observation|ipython)\|>", re.I)
_BARRED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")
# A file often names one token that ends an answer, where its model uses two or three.
_ENDINGS = (
    *("<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)


def endings(vocabulary: Container[str]) -> set[str]:
    """The tokens of a vocabulary that are known to end an answer."""
    found = {token for token in _ENDINGS if token in vocabulary}
    # gpt-oss ends its reasoning with `<|end|>`, and then answers.
    return found - {"<|end|>"} if {"<|return|>", "<|call|>"} <= found else found


def is_markup(token: str, templates: Iterable[str]) -> bool:
    """Whether an added token is a control token, even if its file does not say so.

    DeepSeek's folders leave their roles unmarked, and Gemma 4's GGUF its channels and calls.
    """
    return bool(_BARRED.fullmatch(token)) and any(token in source for source in templates)


def any_of(words: Iterable[str]) -> str:
    """A regular expression for the longest of these words that fits."""
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


class Controls:
    """Finds control tokens in text. A split gives text and control tokens in turn, text first."""

    def __init__(self, spellings: list[str]) -> None:
        self._any = re.compile(f"({any_of(spellings)})")
        roles = any_of(filter(_ROLE.fullmatch, spellings))
        self._marked = re.compile(f"{_MARK}(?:{self._any.pattern}{_MARK})?|{_ROLE_MARK}({roles})?")
        self.split_all: Callable[[str], list[str]] = self._any.split

    def mark(self, value: _T) -> _T | str:
        """Marks the control tokens in a string of the template's own, if they are not yet."""
        if not isinstance(value, str):
            return value
        text = self._any.sub(rf"{_MARK}\1{_MARK}", re.sub(f"[{_MARK}{_ROLE_MARK}]", "", value))
        return f"{text[:-2]}{_ROLE_MARK}<|" if text.endswith("<|") else text

    def split_marked(self, text: str) -> list[str]:
        pieces = self._marked.split(text)
        parts = pieces[:1]
        for whole, role, after in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
            if whole or role:
                parts += [whole or role, after]
            else:
                parts[-1] += after
        return parts
