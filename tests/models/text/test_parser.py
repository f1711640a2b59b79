"""The parser of answers, against what each family's own template writes."""

import itertools
import random
from pathlib import Path
from unittest.mock import ANY

import pytest

from metalrt.models._text.formats import ToolCall, answer_format
from metalrt.models._text.parser import AnswerParser, Content, Reasoning
from metalrt.models._text.template import _sandbox
from scripts import fetch
from tests.models.text.support import template

JSON, XML, LLAMA = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct"
GEMMA, HARMONY = "google-gemma-4-31B-it", "openai-gpt-oss-120b"
MISTRAL = "mistralai-Ministral-3-14B-Reasoning-2512"
PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "dry": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "size": {"$ref": "#/$defs/size"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"size": {"enum": ["1", "2"]}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": SCHEMA}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"days": 3}}\n</tool_call>'
F = ToolCall("f", {"days": 3})


def parsed(name, pieces, prompt="<|start|>assistant", tools=TOOLS):
    """The parts, with neighbouring text of one kind joined."""
    parser = AnswerParser(answer_format(template(name)), prompt, tools)
    parts = [part for piece in pieces for part in parser.push(piece)] + parser.finish()
    joined = []
    for kind, run in itertools.groupby(parts, type):
        same = list(run)
        joined += same if kind is ToolCall else [kind("".join(part.text for part in same))]
    return joined


def xml(**arguments):
    lines = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


ANSWERS = [
    (JSON, "\n a < b\n\n", [Content("\n a < b\n\n")]),
    (JSON, "<think>\nHm\n\nso\n</think>\n\n  Yes", [Reasoning("Hm\n\nso"), Content("  Yes")]),
    (JSON, "Write <think> or </think>", [Content("Write <think> or </think>")]),
    (MISTRAL, "[THINK]Hm[/THINK]Yes", [Reasoning("Hm"), Content("Yes")]),
    (JSON, "<thin", [Content("<thin")]),
    (JSON, f"Sure.\n{CALL}\n{CALL}\n", [Content("Sure."), F, F]),
    (JSON, f"<think>Hm\n{CALL}", [Reasoning("Hm"), F]),
    (JSON, f"<think>Say {CALL}?</think>{CALL}", [Reasoning(f"Say {CALL}?"), F]),
    (JSON, f"A <tool_call> is:\n{CALL}", [Content("A <tool_call> is:"), F]),
    (JSON, f"So\n{CALL[:40]}", [Content(f"So\n{CALL[:40]}")]),
    (JSON, CALL.replace("3", "NaN") + CALL, [Content(CALL.replace("3", "NaN")), F]),
    (JSON, CALL.replace("3", '"</tool_call>"'), [ToolCall("f", {"days": "</tool_call>"})]),
    (XML, xml(zip="00420", days=3), [ToolCall("f", {"zip": "00420", "days": 3})]),
    (XML, xml(zip=420, days="soon"), [ToolCall("f", {"zip": "420", "days": "soon"})]),
    (XML, xml(size=1, limit="null"), [ToolCall("f", {"size": "1", "limit": None})]),
    (XML, xml(zip="    return x\n"), [ToolCall("f", {"zip": "    return x\n"})]),
    (
        XML,
        xml(zip="</parameter>!", dry=True),
        [ToolCall("f", {"zip": "</parameter>!", "dry": True})],
    ),
    (XML, (bad := xml(zip=1, days=2).replace("</parameter>\n", "", 1)), [Content(bad)]),
    (LLAMA, '<|python_tag|>{"name": "f", "parameters": {"days": 3}}', [F]),
    (LLAMA, '{"name": "Ada", "born": 1815}', [Content('{"name": "Ada", "born": 1815}')]),
    (GEMMA, "<|channel>thought\nHm<channel|>Yes<channel|>", [Reasoning("Hm"), Content("Yes")]),
    (GEMMA, "<|channel>thought\nHm<|tool_call>call:f{days:3}<tool_call|>", [Reasoning("Hm"), F]),
    (GEMMA, (bad := "<|tool_call>call:f{days:}<tool_call|>"), [Content(bad)]),
    (
        HARMONY,
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>Yes",
        [Reasoning("Hm"), Content("Yes")],
    ),
    (
        HARMONY,
        "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"days":3}',
        [Content("Wait"), F],
    ),
    (HARMONY, (bad := ' to=functions.f<|channel|>commentary<|message|>{"da'), [Content(bad)]),
    (HARMONY, "No header", [Content("No header")]),
]


@pytest.mark.parametrize(("name", "text", "parts"), ANSWERS)
def test_an_answer_has_the_same_parts_whole_and_by_characters(name, text, parts):
    assert parsed(name, [text]) == parts
    assert parsed(name, text) == parts


def test_spliced_answers_have_the_same_parts_however_they_are_cut():
    rng = random.Random(0)
    for name, text, _ in ANSWERS * 20:
        other = rng.choice([text for family, text, _ in ANSWERS if family == name])
        text = text[: rng.randint(0, len(text))] + other[rng.choice([0, rng.randrange(9)]) :]
        assert parsed(name, text) == parsed(name, [text]), text


def test_text_is_held_only_while_it_could_be_markup():
    parser = AnswerParser(answer_format(template(XML)), "assistant\n<think>\n", TOOLS)
    assert parser.thinking
    assert parser.push("Hm\n</") == [Reasoning("Hm")]
    assert parser.push("think>\n\nA <tool_call>") == [Content("A ")]
    assert parser.push(" tag") == [Content("<tool_call>"), Content(" tag")]
    assert parser.push(xml(days=3)) == [F]
    assert parser.message() == {
        "role": "assistant",
        "content": "A <tool_call> tag",
        "reasoning_content": "Hm",
        "tool_calls": [
            {"type": "function", "id": ANY, "function": {"name": "f", "arguments": {"days": 3}}}
        ],
    }


def test_without_tools_a_call_is_text():
    assert parsed(JSON, CALL, tools=()) == [Content(CALL)]


def test_every_template_that_is_recognised_writes_calls_that_are_read_back():
    arguments = {"days": 3, "dry": False, "tags": ["a:b", "c"], "zip": ' "é",\n{x:1}\n'}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    recognised = set()
    for file in Path(fetch.llama_cpp(), "models", "templates").glob("*.jinja"):
        if calls := answer_format(file.read_text()).calls:
            recognised.add(file.stem)
            text = (
                _sandbox()
                .from_string(file.read_text())
                .render(messages=messages, tools=TOOLS, bos_token="", eos_token="")
            )
            text = text.rpartition("QUESTION")[2]
            if not calls.opener:
                text = text.partition("assistant")[2].removeprefix("<|end_header_id|>")
            found = parsed(file.stem, [text.removesuffix("<|eot_id|>")])
            assert ToolCall("f", arguments) in found, file.stem
    assert recognised >= {JSON, XML, LLAMA, GEMMA, HARMONY, "Qwen3-Coder", "Qwen-QwQ-32B"}
