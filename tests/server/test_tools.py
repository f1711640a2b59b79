"""Reasoning and tool calls in each family's form, through both APIs' own packages."""

import json

import jsonschema
import openai
import pytest

from tests.models import checkpoints
from tests.models.text.test_parser import xml
from tests.server.support import (
    HELLO,
    THINKING,
    anthropic_answers,
    openai_answers,
    reciter,
    serving,
)

TYPES = {"code": "string", "days": "integer", "hours": "integer", "zip": "string"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
THOUGHT = " ".join(f"step{i}" for i in range(60))
ARGUMENTS = {"days": 3, "zip": "00420"}
_JSON = json.dumps(ARGUMENTS)
CALLS = {
    "json": f"<think>\n{THOUGHT}\n</think>\n\n"
    f'<tool_call>\n{{"name": "f", "arguments": {_JSON}}}\n</tool_call>',
    "xml": f"{THOUGHT}\n</think>\n\n{xml(**ARGUMENTS)}",
    "llama": f'{{"name": "f", "parameters": {_JSON}}}',
    "gemma": f"<|channel>thought\n{THOUGHT}\n<channel|>"
    '<|tool_call>call:f{days:3,zip:<|"|>00420<|"|>}<tool_call|>',
    "harmony": f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_JSON}",
}


def openai_tools(schema=SCHEMA, names="f", **others):
    functions = [{"name": name, "parameters": schema, **others} for name in names]
    return [{"type": "function", "function": function} for function in functions]


def anthropic_tools(schema=SCHEMA, names="f"):
    return [{"name": name, "input_schema": schema} for name in names]


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or []]
    return [(function.name, json.loads(function.arguments)) for function in functions]


def all_answers(served, **options):
    """The reasoning, the text and the calls, by both APIs, streamed and not."""
    for answer in openai_answers(served, tools=openai_tools(), reasoning_effort="low", **options):
        (choice,) = answer.choices
        assert (choice.finish_reason == "tool_calls") == bool(calls_of(choice))
        reasoning = getattr(choice.message, "reasoning_content", "")
        yield reasoning, choice.message.content or "", calls_of(choice)
    for answer in anthropic_answers(served, tools=anthropic_tools(), thinking=THINKING, **options):
        calls = [(block.name, block.input) for block in answer.content if block.type == "tool_use"]
        assert (answer.stop_reason == "tool_use") == bool(calls)
        texts = [[getattr(b, kind, "") for b in answer.content] for kind in ("thinking", "text")]
        yield *map("".join, texts), calls


@pytest.fixture(scope="module", params=CALLS)
def caller(request, tmp_path_factory):
    folder = reciter(tmp_path_factory.mktemp("caller"), request.param, CALLS[request.param])
    with serving(folder, "--context=4096") as served:
        served.family = request.param
        yield served


def test_a_call_and_its_reasoning_come_apart(caller):
    thought = THOUGHT if THOUGHT in CALLS[caller.family] else ""
    assert list(all_answers(caller)) == [(thought, "", [("f", ARGUMENTS)])] * 4


def _reused(caller, prompt, answer):
    """The least that a next turn should find: all, but for part of a page and gpt-oss's call,
    which its template rewrites.
    """
    return prompt + answer - 32 - 25 * (caller.family == "harmony")


def test_openais_own_answer_object_hits_the_cache(caller):
    options = {"tools": openai_tools(), "reasoning_effort": "low"}
    for answer in openai_answers(caller, **options):
        message, usage = answer.choices[0].message, answer.usage
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
        second = caller.chat([*HELLO, message, result], max_tokens=1, **options).usage
        least = _reused(caller, usage.prompt_tokens, usage.completion_tokens)
        assert least <= second.prompt_tokens_details.cached_tokens < second.prompt_tokens


def test_anthropics_own_answer_object_hits_the_cache(caller):
    options = {"tools": anthropic_tools(), "thinking": THINKING}
    for answer in anthropic_answers(caller, **options):
        result = {"type": "tool_result", "tool_use_id": answer.content[-1].id, "content": "Sunny"}
        reminder = {"type": "text", "text": "<system-reminder>Be brief</system-reminder>"}
        turns = [answer.to_param(), {"role": "user", "content": [result, reminder]}]
        second, usage = caller.message([*HELLO, *turns], 1, **options).usage, answer.usage
        prompt = usage.input_tokens + usage.cache_read_input_tokens
        assert second.cache_read_input_tokens >= _reused(caller, prompt, usage.output_tokens)


def test_a_strict_tool_lets_a_right_call_through(caller):
    answer = caller.chat(tools=openai_tools(strict=True), reasoning_effort="low")
    assert calls_of(answer.choices[0]) == [("f", ARGUMENTS)]


def test_a_forced_call_fits_its_schema_whatever_the_model_would_say(caller):
    point = {"type": "object", "properties": {"x": {"const": 7}}, "required": ["x"]}
    properties = {
        "at": {"$ref": "#/$defs/point"},
        "Dry": {"type": "boolean"},
        "unit": {"enum": ["m", "1"]},
    }
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema |= {"additionalProperties": False}
    schema |= {"$defs": {"point": point | {"additionalProperties": False}}}
    for choice in ("required", {"type": "function", "function": {"name": "h"}}):
        answer = caller.chat(
            tools=openai_tools(schema, "gh"),
            tool_choice=choice,
            parallel_tool_calls=False,
            reasoning_effort="low",
            max_tokens=500,
        )
        ((name, arguments),) = calls_of(answer.choices[0])
        assert name in ("gh" if choice == "required" else "h")
        jsonschema.validate(arguments, schema)
    choice = {"type": "tool", "name": "g"}
    answer = caller.message(tools=anthropic_tools(schema, "gh"), tool_choice=choice)
    assert (answer.stop_reason, answer.content[-1].name) == ("tool_use", "g")
    jsonschema.validate(answer.content[-1].input, schema)


def test_a_schema_binds_after_the_thinking(caller):
    schema = {"enum": [{"fine": True}]}
    form = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    message = caller.chat(response_format=form, reasoning_effort="low").choices[0].message
    assert json.loads(message.content) == {"fine": True}
    assert caller.family == "llama" or message.reasoning_content == THOUGHT
    output = {"format": {"type": "json_schema", "schema": schema}}
    # Without thinking, gpt-oss's prompt would not end in the reciter's cue.
    options = {"thinking": THINKING} if caller.family == "harmony" else {}
    block = caller.message(output_config=output, **options).content[len(options)]
    assert json.loads(block.text) == {"fine": True}


TYPED = {"zip": "00420", "days": 3, "hours": "soon", "code": "    return x\n"}
BROKEN = '<tool_call>\n{"name": "f", "arguments": {"days": }}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "text", "options", "expected"),
    [
        ("xml", f"Hm\n</think>\n\nSure\n\n{xml(**TYPED)}", {}, ("Hm", "Sure", [("f", TYPED)])),
        ("xml", f"Hm\n{xml(days=3)}", {}, ("Hm", "", [("f", {"days": 3})])),
        ("json", BROKEN, {}, ("", BROKEN, [])),
        ("json", BROKEN, {"max_tokens": 4}, ("", '<tool_call>\n{"name', [])),
    ],
    ids=["types and spaces", "in unclosed thinking", "malformed", "cut"],
)
def test_awkward_calls(tmp_path, family, text, options, expected):
    with serving(reciter(tmp_path, family, text), "--context=4096") as served:
        assert list(all_answers(served, **options)) == [expected] * 4


def test_several_calls_unless_the_request_wants_one_or_none(tmp_path):
    text = "\n".join(f'<tool_call>{{"name":"{name}"}}</tool_call>' for name in "fg")
    with serving(reciter(tmp_path, "json", text), "--context=4096") as served:
        assert list(all_answers(served)) == [("", "", [("f", {}), ("g", {})])] * 4
        (choice,) = served.chat(tools=openai_tools(), parallel_tool_calls=False).choices
        assert (calls_of(choice), choice.finish_reason) == ([("f", {})], "tool_calls")
        assert not calls_of(served.chat(tools=openai_tools(), tool_choice="none").choices[0])


def test_tools_are_refused_under_a_template_of_no_known_form():
    with serving(checkpoints.tiny("llama", tokenizer=True)) as served:
        with pytest.raises(openai.BadRequestError, match="chat template writes no calls") as caught:
            served.chat(tools=openai_tools())
        assert caught.value.param == "tools"
