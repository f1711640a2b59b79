"""Brings messages, in the forms that clients send, into the one form that templates read."""

import contextlib
import json
from collections.abc import Container, Mapping

import numpy as np

from metalrt.models._text.formats import JSON_CALLS, AnswerFormat, at_path
from metalrt.models._text.parser import split_reasoning

Message = dict[str, object]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MEDIA = ("image", "audio", "video", "file")
# Programs pass these to every model, and one that does not reason has no use for them.
_SWITCHES = ("enable_thinking", "thinking", "reasoning_effort", "add_generation_prompt")


def plain(value: object) -> object:
    """A copy made of JSON's types, since the sandbox lets a template call an object's methods."""
    if isinstance(value, str):
        value.encode()  # refuses a lone surrogate, which could pass for a control token's mark
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    if value is None or isinstance(value, int | float):
        return value
    raise TypeError(
        "chat: messages and variables must be made of dicts, lists, strings and numbers (a tool "
        f"is its JSON schema), got a {type(value).__name__}"
    )


def check_variables(variables: Mapping[str, object], known: Container[str]) -> None:
    """Refuses what a template would ignore, such as a misspelt keyword, or tools it cannot show."""
    for name, value in variables.items():
        empty = name in ("tools", "documents") and not value
        if name == "messages" or not (name in known or name in _SWITCHES or empty):
            raise TypeError(f"unexpected keyword {name!r}: no chat template of this model reads it")


def check_shown(turns: list[Message], source: str, text: str) -> None:
    """Refuses a message that a template has skipped, as many do with what they do not know."""
    for turn in turns:
        role, content = str(turn["role"]), turn["content"]
        known = role in ("user", "assistant") or role in source
        if not known and isinstance(content, str) and content.strip() not in text:
            raise ValueError(f"chat: this model's template leaves out the role {role!r:.40}")
        if turn.get("tool_calls") and not content and "tool_calls" not in source:
            raise ValueError("chat: this model's template leaves out tool_calls")


def tidy(messages: object, source: str, markup: AnswerFormat) -> list[Message]:
    """`source` is the template's. Reasoning that an answer holds in `markup` gets its own field."""
    if not isinstance(messages, list | tuple) or not all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str)
        for message in messages
    ):
        raise TypeError(
            "chat: messages must be a list such as [{'role': 'user', 'content': 'Hello'}], "
            f"got {messages!r:.80}"
        )
    if not messages:
        raise ValueError("chat: there are no messages")
    return [_tidy(message, source, markup) for message in messages]


def _tidy(message: Mapping[str, object], source: str, markup: AnswerFormat) -> Message:
    # Templates expect no key in place of None, and differ in where they look for reasoning.
    fields = {key: plain(value) for key, value in message.items() if value is not None}
    content = fields["content"] = _text_of(fields.get("content", ""))
    role = fields["role"]
    if role == "developer" and "developer" not in source:  # OpenAI's newer name
        fields["role"] = "system"
    if role == "assistant" and isinstance(content, str) and not fields.keys() & REASONING_KEYS:
        fields |= split_reasoning(markup, content)
    if "tool_calls" in fields and "tool_calls" not in source and JSON_CALLS.opener in source:
        fields = _with_calls_in_content(fields)
    reasoning = next((fields[key] for key in REASONING_KEYS if key in fields), None)
    if reasoning is not None:
        return {"thinking": reasoning, **fields, "reasoning_content": reasoning}
    return fields


def _with_calls_in_content(message: Message) -> Message:
    """SmolLM3's template offers tools, but expects earlier calls as the model wrote them."""
    calls, text = with_parsed_arguments(message).get("tool_calls"), str(message["content"])
    if not isinstance(calls, list) or JSON_CALLS.opener in text:
        return message
    written = (json.dumps(at_path(x, ["function"]) or x, ensure_ascii=False) for x in calls)
    blocks = [f"{JSON_CALLS.opener}\n{call}\n{JSON_CALLS.closer}" for call in written]
    return message | {"content": "\n".join(filter(None, [text, *blocks]))}


def _text_of(content: object) -> object:
    """Joins a list of text parts. Other lists and objects are a tool's data, and stay."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        if not isinstance(part, dict):
            return content
        if str(kind := part.get("type")).removeprefix("input_").startswith(_MEDIA):
            raise ValueError(f"chat: a message's content must be text, got a part of type {kind}")
        if not isinstance(part.get("text"), str):
            return content
        texts.append(part["text"])
    return "".join(texts)


def with_parsed_arguments(message: Message) -> Message:
    """OpenAI's API gives a call's arguments as a string of JSON, and templates want an object."""
    if not isinstance(calls := plain(message.get("tool_calls")), list):
        return message
    for call in calls:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict) and isinstance(text := function.get("arguments"), str):
            with contextlib.suppress(json.JSONDecodeError):
                function["arguments"] = plain(json.loads(text or "{}"))
    return message | {"tool_calls": calls}
