"""Text to tokens and back, whichever container the vocabulary came in."""

import array
import contextlib
import functools
import operator
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from metalrt._types import constructor_shows
from metalrt.models._text.controls import Controls, is_markup
from metalrt.models._text.stream import TextStream, TokenBytes

if TYPE_CHECKING:
    import tokenizers

_CACHE_SIZE = 1 << 22  # characters: several histories of 250,000 tokens, in about 10 MB
_ENTRY_SIZE = 128  # what an entry costs beside its text
_TOOL_RESULT = re.compile(r"tool.(response|result|output)|<\|call\|>", re.IGNORECASE)


class Contents(NamedTuple):
    """What a container holds of a tokenizer.

    Attributes:
        templates: The source of each chat template by its name, such as "default".
        named: The tokens that templates use by name, such as `bos_token`.
        bos, chat_bos: What starts a document, and what starts a chat if its template does not.
        unused: Ids that only fill the vocabulary up, and have no text.
    """

    path: Path
    backend: "tokenizers.Tokenizer"
    templates: Mapping[str, str]
    named: Mapping[str, str]
    stop_tokens: list[int]
    bos: list[int]
    chat_bos: Sequence[int] = ()
    unused: Sequence[int] = ()


@constructor_shows()
class Tokenizer:
    """A checkpoint's vocabulary and chat template. Get one from `load_tokenizer` or a model.

    Attributes:
        stop_tokens: The tokens that end an answer, in ascending order.
        chat_template: The source of its default chat template, or None.
    """

    def __init__(self, _contents: Contents) -> None:
        from tokenizers import AddedToken

        from metalrt.models._text.template import ChatTemplates

        path, backend, templates, named, stops, self._bos, chat_bos, unused = _contents
        self._backend, self._chat_bos = backend, list(chat_bos)
        self.stop_tokens = tuple(sorted(set(stops)))
        templates = {name: source for name, source in templates.items() if source.strip()}
        self.chat_template = templates.get("default")

        added = backend.get_added_tokens_decoder()
        for token in added.values():
            if not token.special and is_markup(token.content, templates.values()):
                token.special = True
                backend.add_tokens([token])
        self._added = {token.content: i for i, token in added.items()}
        self._controls = frozenset(i for i, token in added.items() if token.special)
        self._spelt = {added[i].content: added[i] for i in self._controls}
        self._finder = Controls(list(self._spelt))
        self._templates = ChatTemplates(path, templates, named, self._finder)
        self._bytes = TokenBytes(backend, unused)
        self._token_bytes = self._bytes.__getitem__

        # The library gets only the text between control tokens. Some tokenizers put a space before
        # the first such text alone, so the others follow a token that nobody can guess.
        backend.encode_special_tokens = True
        self._lead = f"\U000f0000{secrets.token_hex(8)}"
        backend.add_tokens([AddedToken(self._lead, normalized=False)])
        self._cache: dict[tuple[str, bool], Sequence[int]] = {}
        self._cached = 0

    def encode(self, text: str, special: bool = False, *, bos: bool = False) -> list[int]:
        """The tokens of `text`. Control tokens in it are text unless `special`.

        With `bos`, they start as the model's documents did in training, such as with Llama's BOS.
        """
        if not isinstance(text, str):
            raise TypeError(f"encode: text must be a str, got {type(text).__name__}")
        parts = self._finder.split_all(text) if special else [text]
        return self._encode(parts, self._bos if bos else [])

    def decode(self, ids: Iterable[int]) -> str:
        """The text of some tokens, control tokens included. Padding of the vocabulary has none."""
        data = b"".join(self._bytes[operator.index(token)] for token in ids)
        return data.removeprefix(b" " * self._bytes.space_prefix).decode(errors="replace")

    def stream(self, stop: str | Iterable[str] = ()) -> TextStream:
        """A streaming detokeniser, whose text ends before the first of the `stop` strings.

        `push(token)` gives the new text, in whole characters, and `finish()` what was held back.
        `stopped` is the stop string that was met, or None. The tokens are taken to continue a
        text, so a leading space stays.
        """
        return TextStream(self._bytes, stop, False)

    def chat(self, messages: Sequence[Mapping[str, object]], **variables: object) -> list[int]:
        """The tokens of a conversation in the chat template, up to the start of the next answer.

        `variables`, such as `tools` and `enable_thinking`, go to the template, and one that it
        never reads is a TypeError. Control tokens in them and in the messages are text.
        `continue_final_message=True` leaves the last message open.
        """
        return self._encode(self._templates.render(messages, variables), self._chat_bos)

    @functools.cached_property
    def _turn_ends(self) -> frozenset[int]:
        """The stop tokens, and the control token that the template writes after each message."""
        ends, text = set(self.stop_tokens), "What follows this?"
        for roles in ("system user", "user assistant user"):
            with contextlib.suppress(ValueError):  # no template, or none with a system message
                parts = self._templates.render(
                    [{"role": role, "content": text} for role in roles.split()], {}
                )
                pairs = zip(parts[::2], parts[1::2], strict=False)
                ends.update(self._added[token] for before, token in pairs if text in before)
        return frozenset(ends)

    @property
    def _tool_results(self) -> frozenset[int]:
        """The tokens that templates write around a tool's result, or just before it."""
        return frozenset(i for text, i in self._added.items() if _TOOL_RESULT.search(text))

    def _encode(self, parts: list[str], bos: list[int]) -> list[int]:
        """`parts` holds text and control tokens in turn. `bos` comes first, and only once."""
        ids: list[int] = []
        controls = [None, *(self._spelt[part] for part in parts[1::2]), None]
        for text, before, after in zip(parts[::2], controls, controls[1:], strict=False):
            text = text.lstrip() if before and before.rstrip else text
            text = text.rstrip() if after and after.lstrip else text
            ids += self._remembered(text, first=before is None)
            if after:
                ids.append(self._added[after.content])
        return ids if ids[: len(bos)] == bos else bos + ids

    def _remembered(self, text: str, first: bool) -> Sequence[int]:
        """A chat sends its whole history at each turn, and only its new messages are encoded."""
        ids = self._cache.get((text, first))
        if ids is None:
            ids = array.array("I", self._encode_text(text, first))
            self._cached += len(text) + _ENTRY_SIZE
            self._cache[text, first] = ids
            if self._cached > _CACHE_SIZE:
                self._cache, self._cached = {}, 0
        return ids

    def _encode_text(self, text: str, first: bool = False) -> list[int]:
        """The tokens of plain text, which is the `first` of its document or follows a token."""
        text.encode()  # names a lone surrogate, which the library would take for a wrong type
        lead = "" if first else self._lead
        ids: list[int] = self._backend.encode(lead + text, add_special_tokens=False).ids
        del ids[: bool(lead)]
        for control in self._controls.intersection(ids):  # which merges reach in some vocabularies
            if (spelling := self._bytes[control].decode()) in text:
                letters = [i for i in map(self._backend.token_to_id, spelling) if i is not None]
                ids = [i for token in ids for i in (letters if token == control else [token])]
        return ids
