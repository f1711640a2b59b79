"""Bad requests get a 4xx in their API's form, and only the right senders get in."""

import copy
import json
import random

import anthropic
import openai
import pytest

from metalrt import _cli
from metalrt._server import app, fields
from tests.server.support import HELLO, THINKING, serving, until
from tests.server.test_tools import SCHEMA, anthropic_tools, openai_tools

CHAT, PLAIN, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
REQUEST = {"model": "m", "messages": HELLO, "max_tokens": 2}
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


def _schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"messages": IMAGE}, "messages[0].content[0].type"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        ({"model": None}, "model"),
        ({"temperature": -1}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"n": 129}, "n"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "chat_template_kwargs"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": _schema({"type": "array", "uniqueItems": True})}, "response_format"),
        ({"response_format": _schema({"$ref": "file:///schema.json"})}, "response_format"),
        ({"response_format": _schema({"const": "x" * 300_000})}, "response_format"),
    ],
)
def test_a_refusal_names_its_field(poet, change, field):
    status, text = poet.raw(CHAT, REQUEST | change)
    assert (status, json.loads(text)["error"]["param"]) == (400, field)


def test_the_packages_raise_their_own_errors(poet):
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\].type") as caught:
        poet.message(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.NotFoundError):
        poet.openai.responses.create(model="m", input="Hello")
    assert poet.chat(extra_body={"unheard_of": 1}, user="me").choices[0].finish_reason == "stop"


@pytest.mark.parametrize("words", [17_000, 5_000_000])
def test_an_overlong_prompt_gets_the_error_that_clients_know(poet, words):
    messages = [{"role": "user", "content": "1 " * words}]
    for request in (lambda: poet.chat(messages, stream=True), lambda: poet.complete("1 " * words)):
        with pytest.raises(
            openai.BadRequestError, match="maximum context length is 16384"
        ) as error:
            request()
        assert error.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 16383"):
        poet.message(messages)
    count = poet.anthropic.messages.count_tokens(model="m", messages=messages).input_tokens
    assert words <= count < 2.1 * words


def test_a_body_is_limited_in_size_and_nesting(poet):
    for body in (b"{", b"[]", b"\xff", b'{"a":' * 70 + b"1" + b"}" * 70, b"[" * 100_000):
        status, text = poet.raw(CHAT, body)
        assert (status, json.loads(text)["error"]["param"]) == (400, "body")
    assert poet.raw(CHAT, b"[" * 600_000)[0] == 413
    status, text = poet.raw(MESSAGES, b"{}", {"Content-Length": fields.MAX_BODY + 1})
    assert (status, json.loads(text)["error"]["type"]) == (413, "request_too_large")


def test_a_full_queue_is_a_429(poet, monkeypatch):
    monkeypatch.setattr(app, "MAX_QUEUED", 1)
    with poet.stepping():
        held = [poet.send(CHAT, REQUEST) for _ in range(3)]
        until(lambda: poet.app._requests == 3)
        with pytest.raises(openai.RateLimitError):
            poet.chat()
        with pytest.raises(anthropic.RateLimitError):
            poet.message()
    assert [connection.getresponse().status for connection in held] == [200] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "example.com:8080"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Host": "[::1"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://[::1]:3000"}, 200),
    ],
)
def test_a_web_page_cannot_use_the_loopback(poet, headers, status):
    assert poet.raw(CHAT, REQUEST, headers)[0] == status


def test_a_key_is_checked_and_another_host_needs_one(poet, monkeypatch, capsys):
    monkeypatch.delenv("METALRT_API_KEY", raising=False)
    assert _cli.main(["serve", "--host=0.0.0.0", "--model=/nowhere"]) == 1
    assert "needs --api-key" in capsys.readouterr().err
    assert _cli.main(["serve", f"--port={poet.port}", "--model=/nowhere"]) == 1
    assert "already in use" in capsys.readouterr().err
    monkeypatch.setenv("METALRT_API_KEY", "key")
    with serving(poet.folder, "--context=256") as served:
        assert served.chat().choices and served.message().id
        with pytest.raises(openai.AuthenticationError):
            served.openai.with_options(api_key="ke").models.list()
        with pytest.raises(anthropic.AuthenticationError):
            served.anthropic.with_options(api_key="keys").models.list()
        assert served.raw(CHAT, REQUEST, {"Authorization": "Bearer \xe9"})[0] == 401
        assert served.raw("/health", None, method="GET")[0] == 200


_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"days": 1}'}}
_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"days": 1}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "x"}]}
_COMMON = REQUEST | {"stream": False, "temperature": 1, "top_p": 1, "top_k": 5, "seed": 1}
_OPENAI = _COMMON | {"n": 1, "stop": ["x"], "logit_bias": {"5": 1}, "frequency_penalty": 1}
_ANTHROPIC = _COMMON | {
    "system": [{"type": "text", "text": "Be brief"}],
    "messages": [
        *HELLO,
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, _USE]},
        {"role": "user", "content": [_RESULT]},
    ],
    "tools": anthropic_tools(),
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": THINKING,
    "stop_sequences": ["x"],
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
}
VALID = {
    CHAT: _OPENAI
    | {
        "messages": [
            *HELLO,
            {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "x"}]},
        ],
        "tools": openai_tools(strict=True),
        "tool_choice": "auto",
        "response_format": _schema(SCHEMA),
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": False},
    },
    PLAIN: _OPENAI | {"prompt": ["Hi", [1, 2]], "echo": True, "logprobs": 1},
    MESSAGES: _ANTHROPIC,
    f"{MESSAGES}/count_tokens": _ANTHROPIC,
}
ODD = [None, True, 0, -1, 2, 2**70, 10**400, 1e-45, 3e38, float("nan"), float("-inf"), [], {}, [[]]]
ODD += ["", "\ud800", "\0\"'\\", "<|im_end|>", "system", "tool", "string", {"$ref": "#"}, [None]]


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def test_no_mutation_of_a_request_is_a_server_error(poet):
    rng, statuses = random.Random(0), []
    for path, valid in VALID.items():
        assert poet.raw(path, valid)[0] == 200
        for _ in range(150):
            body = copy.deepcopy(valid) | {"stream": rng.random() < 0.3}
            for _ in range(rng.randint(1, 2)):
                (holder, key), (other, its) = rng.choices(list(_places(body)), k=2)
                holder[key] = copy.deepcopy(rng.choice(ODD) if rng.random() < 0.8 else other[its])
            status, text = poet.raw(path, body)
            assert status in (200, 400) and (status == 200) != ('"error":{' in text), (body, text)
            statuses.append(status)
    assert min(statuses.count(200), statuses.count(400)) > 100
    assert poet.chat().choices[0].finish_reason == "stop"
