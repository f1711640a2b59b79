"""Chat templates, run in Jinja's sandbox with the settings and helpers that transformers gives."""

import datetime
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox
import numpy as np

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ChatTemplates:
    """A checkpoint's templates by name, and the named tokens that they use, such as `bos_token`."""

    def __init__(self, path: Path, sources: Mapping[str, str], tokens: Mapping[str, str]) -> None:
        self.path, self.sources, self.tokens = path, sources, tokens

    def render(
        self,
        messages: Sequence[Mapping[str, object]],
        variables: Mapping[str, object],
        escape: Callable[[str], str],
    ) -> str:
        """Every string that the caller gave goes through `escape` first."""
        if not isinstance(messages, list | tuple) or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise TypeError(
                "chat: messages must be a list such as [{'role': 'user', 'content': 'Hello'}], "
                f"got {messages!r:.80}"
            )
        if not messages:
            raise ValueError("chat: there are no messages")
        with_tools = variables.get("tools") is not None and "tool_use" in self.sources
        source = self.sources.get("tool_use" if with_tools else "default")
        if source is None:
            raise ValueError(f"{self.path}: there is no default chat template")
        given = {**variables, "messages": [_tidy(message) for message in messages]}
        names = {"tools": None, "documents": None, "add_generation_prompt": True, **self.tokens}
        values = {name: _plain(value, escape) for name, value in given.items()}
        try:
            return _compile(source).render({**names, **values})
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"{self.path}: the chat template failed: {error}") from error


def _tidy(message: Mapping[str, object]) -> dict[str, object]:
    """Templates expect no key in place of None, and differ in where they look for reasoning."""
    fields = {key: value for key, value in message.items() if value is not None}
    for key in _REASONING_KEYS:
        if key in fields:
            return {"thinking": fields[key], **fields, "reasoning_content": fields[key]}
    return fields


def _plain(value: object, escape: Callable[[str], str]) -> object:
    """A copy made of JSON's types, since the sandbox lets a template call an object's methods."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return escape(str.__str__(value))
    if isinstance(value, Mapping):
        return {_plain(key, escape): _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(
        "chat: messages and variables must be made of dicts, lists, strings and numbers (a tool "
        f"is its JSON schema), got a {type(value).__name__}"
    )


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys, which no model saw in training.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(source)
