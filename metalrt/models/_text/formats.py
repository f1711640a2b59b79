"""How each family of models writes its reasoning and its tool calls."""

import contextlib
import json
import math
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Tool = Mapping[str, object]
Schema = Mapping[str, object]
Schemas = Mapping[str, Schema]

_JSON_TYPES: dict[type, list[str]] = {
    bool: ["boolean"],
    int: ["integer", "number"],
    float: ["integer", "number"],
    list: ["array"],
    dict: ["object"],
    type(None): ["null"],
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_XML_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
    re.DOTALL,
)
_GEMMA_WORD = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])\s*([^{}\[\],:"<]+)(?=:)', re.DOTALL
)


@dataclass(frozen=True)
class ToolCall:
    """A call of one of the tools that the model was offered. Its result refers to it by `id`."""

    name: str
    arguments: dict[str, object]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class CallFormat:
    """The markup of one tool call.

    Attributes:
        opener: Marks the call's start. If empty, a call can only be the whole answer.
        begins: The ways in which the text after the opener can begin.
        closer: Marks its end. If empty, a call runs to the end of the answer.
        read: Parses the text between them, and raises ValueError if that is malformed.
    """

    opener: str
    begins: tuple[str, ...]
    closer: str
    read: Callable[[str, Schemas], ToolCall]


@dataclass(frozen=True)
class AnswerFormat:
    """The markup of a model's answers.

    Attributes:
        thinking: The markers before and after the reasoning, if the model reasons.
        calls: None if its template has no tools, or has them in an unknown form.
        reserved: Whether those markers are control tokens, which count anywhere. Otherwise only
            the start of an answer can open the reasoning, and later text may quote them.
        channels: Whether an answer is several messages, each with a header, as gpt-oss's is.
        text_before_calls: Whether the template can write an earlier answer's text before its calls.
    """

    thinking: tuple[str, str] | None = None
    calls: CallFormat | None = None
    reserved: bool = False
    channels: bool = False
    text_before_calls: bool = True

    def skip_thinking(self, prompt: str) -> str:
        """The text that gives an answer empty reasoning, after a prompt that makes it reason.

        Other prompts get none, since their templates also serve models that never reason.
        """
        opener, closer = self.thinking or ("", "")
        if self.channels and prompt.endswith("<|start|>assistant"):
            return f"{opener}<|end|><|start|>assistant"  # a tool call may still follow
        return f"\n{closer}\n\n" if opener and prompt.rstrip().endswith(opener) else ""

    def message(self, text: str, reasoning: str, calls: Sequence[ToolCall]) -> dict[str, object]:
        """An answer as a message of a chat's history, in the form that the template takes."""
        if calls and not self.text_before_calls:
            text, reasoning = "", "\n\n".join(filter(None, [reasoning, text]))
        functions = [(call.id, {"name": call.name, "arguments": call.arguments}) for call in calls]
        tool_calls = [{"type": "function", "id": id, "function": f} for id, f in functions]
        rest = {"reasoning_content": reasoning, "tool_calls": tool_calls}
        return {"role": "assistant", "content": text} | {k: v for k, v in rest.items() if v}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a JSON number")
    return number


def _loads(text: str) -> object:
    """Parses JSON, and lets strings hold raw newlines, which models write into code."""
    return json.loads(text, strict=False, parse_float=_finite, parse_constant=_finite)


def _call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    if not name or not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return ToolCall(name, arguments)


def _groups(pattern: str, text: str) -> tuple[str, ...]:
    if not (match := re.fullmatch(pattern, text.strip(), re.DOTALL)):
        raise ValueError("the call is malformed")
    return match.groups()


def _read_json(text: str, _: Schemas) -> ToolCall:
    if not isinstance(call := _loads(text), dict):
        raise ValueError("a call is an object")
    return _call(call.get("name"), call.get("arguments", call.get("parameters", {})))


def _read_llama(text: str, schemas: Schemas) -> ToolCall:
    """Nothing need mark the call, so only a tool's name tells it from an answer in JSON."""
    call = _read_json(text.strip().removeprefix("<|python_tag|>"), schemas)
    if call.name not in schemas:
        raise ValueError("no tool has that name")
    return call


def _read_xml(text: str, schemas: Schemas) -> ToolCall:
    name, body = _groups(r"<function=([^>\n]+)>(.*)</function>", text)
    root, arguments, at = schemas.get(name, {}), {}, 0
    while parameter := _XML_PARAMETER.match(body, at):
        key, at = parameter[1], parameter.end()
        arguments[key] = _typed(
            parameter[2], alternatives(at_path(root, ["properties", key]), root)
        )
    if body[at:].strip():
        raise ValueError("a parameter is malformed")
    return _call(name, arguments)


def at_path(schema: object, path: Sequence[str]) -> object:
    for key in path:
        schema = schema.get(key) if isinstance(schema, Mapping) else None
    return schema


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """A schema as a list of plain ones, through its references, unions and lists of values.

    Each has a `const`, or one `type`, or allows anything.
    """
    found: list[Schema] = []
    waiting, seen = [schema], set[int]()
    while waiting:
        if id(schema := waiting.pop()) in seen:
            continue
        seen.add(id(schema))
        plain = dict(schema) if isinstance(schema, Mapping) else {}
        union = plain.get("anyOf") or plain.get("oneOf") or plain.get("allOf")
        if "$ref" in plain:
            waiting.append(at_path(root, str(plain["$ref"]).split("/")[1:]))
        elif isinstance(union, list):
            waiting += union
        elif isinstance(values := plain.get("enum"), list):
            found += [{"const": value} for value in values]
        elif isinstance(kinds := plain.get("type"), list):
            found += [plain | {"type": kind} for kind in kinds]
        else:
            found.append(plain)
    return found


def _allows(schema: Schema, value: object) -> bool:
    if "const" in schema:
        return schema["const"] == value
    return "type" not in schema or schema["type"] in _JSON_TYPES[type(value)]


def _typed(text: str, schemas: list[Schema]) -> object:
    """XML has only text, so it is read as JSON where that gives a type that the schema allows."""
    with contextlib.suppress(ValueError):
        value = _loads(_PYTHON_WORDS.get(text.strip(), text))
        if not isinstance(value, str) and any(_allows(schema, value) for schema in schemas):
            return value
    return text


def _read_gemma(text: str, _: Schemas) -> ToolCall:
    """The arguments are JSON, but for bare keys and a token of their own around strings."""

    def quote(word: re.Match[str]) -> str:
        return json.dumps(word[word.lastindex]) if word.lastindex else word[0]

    name, arguments = _groups(r"call:([^{\s]+)(\{.*)", text)
    return _call(name, _GEMMA_WORD.sub(quote, arguments))


def _read_harmony(text: str, _: Schemas) -> ToolCall:
    """The recipient stands in the message's header, before or after its channel."""
    header, _marker, arguments = text.partition("<|message|>")
    (name,) = _groups(r".*?to=(?:functions\.)?([^\s<]+).*", header)
    return _call(name, arguments.removesuffix("<|call|>"))


JSON_CALLS = CallFormat("<tool_call>", ("{",), "</tool_call>", _read_json)
XML_CALLS = CallFormat("<tool_call>", ("<function=",), "</tool_call>", _read_xml)
LLAMA_CALLS = CallFormat("", ("{", "<|python_tag|>"), "", _read_llama)
GEMMA = AnswerFormat(
    ("<|channel>thought", "<channel|>"),
    CallFormat("<|tool_call>", ("call:",), "<tool_call|>", _read_gemma),
    reserved=True,
    text_before_calls=False,
)
HARMONY = AnswerFormat(
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    CallFormat("", ("",), "", _read_harmony),
    reserved=True,
    channels=True,
    text_before_calls=False,
)


def answer_format(template: str) -> AnswerFormat:
    """Recognises a model's markup by how its chat template writes earlier answers."""
    if "<|channel|>analysis" in template:
        return HARMONY
    if "<|tool_call>call:" in template or "<|turn>model" in template:
        return GEMMA
    if "[/THINK]" in template:  # Mistral's
        return AnswerFormat(("[THINK]", "[/THINK]"), reserved=True)
    calls = None
    tagged = "<tool_call>" in template and "<tool_calls>" not in template
    if tagged and "<function=" in template:
        calls = XML_CALLS
    elif tagged and re.search(r'"arguments\\?": ', template):
        calls = JSON_CALLS
    elif '"parameters": dictionary' in template:
        calls = LLAMA_CALLS
    return AnswerFormat(("<think>", "</think>") if "</think>" in template else None, calls)


def schemas_of(tools: Sequence[Tool]) -> Schemas:
    """The schema of each tool's arguments, by its name. A tool may be wrapped as OpenAI's are."""
    functions = [at_path(tool, ["function"]) or tool for tool in tools]
    pairs = [
        (at_path(function, ["name"]), at_path(function, ["parameters"])) for function in functions
    ]
    return {str(name): schema if isinstance(schema, Mapping) else {} for name, schema in pairs}
