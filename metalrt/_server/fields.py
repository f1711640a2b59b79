"""Reads a request's JSON, and refuses a bad field by its name."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import NoReturn, TypeVar

from metalrt.models._text.prompts import TooLong

MAX_BODY = 16 * 2**20  # bytes
MAX_BRACKETS = 500_000  # which bounds the lists and objects that parsing would make
MAX_NESTING = 64

_T = TypeVar("_T")
_KINDS = {str: "a string", bool: "a boolean", int: "an integer", list: "a list", dict: "an object"}


class ApiError(Exception):
    """A refusal or a failure, which each API puts in its own form."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.status, self.field = status, field


class ContextOverflow(ApiError):
    """The prompt leaves no room for an answer. Clients know this error, and shorten the chat."""

    def __init__(self, field: str | None, tokens: int, limit: int) -> None:
        super().__init__(400, "the prompt is too long", field)
        self.tokens, self.limit = tokens, limit


@contextlib.contextmanager
def blaming(field: str | None) -> Iterator[None]:
    """Turns the library's refusal of a value into a 400 that names its field."""
    try:
        yield
    except TooLong as error:
        raise ContextOverflow(field, error.tokens, error.limit) from None
    except (TypeError, ValueError) as error:
        raise ApiError(400, str(error), field) from None


class Fields:
    """A JSON object, and the path to it. A null counts as an absent field."""

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise ApiError(400, "must be an object", path or "body")
        self.given: dict[str, object] = values
        self.values: dict[str, object] = {k: v for k, v in values.items() if v is not None}
        self._prefix = f"{path}." if path else ""

    def refuse(self, key: str, why: str) -> NoReturn:
        raise ApiError(400, why, self._prefix + key)

    def get(self, key: str, kind: type[_T]) -> _T | None:
        value = self.values.get(key)
        if value is None or (isinstance(value, kind) and type(value) is kind):
            return value
        self.refuse(key, f"must be {_KINDS[kind]}")

    def need(self, key: str, kind: type[_T]) -> _T:
        if (value := self.get(key, kind)) is None:
            self.refuse(key, "is required")
        return value

    def count(self, key: str, least: int, most: int = 2**63) -> int | None:
        if (value := self.get(key, int)) is not None and not least <= value <= most:
            self.refuse(key, f"must be at least {least}" if value < least else f"is over {most}")
        return value

    def choice(self, key: str, *options: str, default: str | None = None) -> str:
        if (value := self.values.get(key, default)) not in options:
            self.refuse(key, f"only these are supported: {', '.join(options)}")
        return str(value)

    def part(self, key: str) -> "Fields":
        return Fields(self.values.get(key, {}), self._prefix + key)

    def parts(self, key: str) -> list["Fields"]:
        items = enumerate(self.get(key, list) or [])
        return [Fields(item, f"{self._prefix}{key}[{i}]") for i, item in items]

    def blocks(self, key: str) -> list["Fields"]:
        """A list of content blocks, for which a string stands as one block of text."""
        if isinstance(text := self.values.get(key), str):
            return [Fields({"type": "text", "text": text})]
        return self.parts(key)

    def texts(self, key: str) -> list[str]:
        """The text of each content block. Any other block, such as an image, is refused."""
        return [block.need(block.choice("type", "text"), str) for block in self.blocks(key)]

    def unsupported(self, harmless: Mapping[str, object]) -> None:
        """Refuses settings that would change the answer, unless they have the harmless value."""
        for key, value in harmless.items():
            if self.values.get(key, value) != value:
                self.refuse(key, "is not supported")


def parse(body: bytes) -> Fields:
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise ApiError(413, f"has over {MAX_BRACKETS} brackets", "body")
    with blaming("body"), contextlib.suppress(RecursionError):
        fields = Fields(json.loads(body))
        level: list[dict[str, object] | list[object]] = [fields.values]
        for _ in range(MAX_NESTING):
            inner = (x.values() if isinstance(x, dict) else x for x in level)
            level = [x for items in inner for x in items if isinstance(x, dict | list)]
        if not level:
            return fields
    raise ApiError(400, f"is nested over {MAX_NESTING} deep", "body")
