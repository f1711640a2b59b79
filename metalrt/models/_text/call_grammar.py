"""Grammars that make a model call a tool in its family's form, with arguments that fit."""

from collections.abc import Iterable, Mapping

from metalrt.models._constraint import AnyConstraint, Constraint, after_thinking, json_rule, literal
from metalrt.models._text import formats
from metalrt.models._text.formats import Schema, Schemas, alternatives
from metalrt.models._text.parser import format_of
from metalrt.models._text.tokenizer import Tokenizer

_TEXT = "/(?s:.*)/"
_ANY: Schema = {"type": ["string", "number", "boolean", "null", "array", "object"]}


def _either(choices: Iterable[str]) -> str:
    return f"({' | '.join(choices)})"


def _properties(schema: Schema) -> list[tuple[str, object, bool]]:
    """The name and the schema of each property, and whether it is required."""
    properties, required = schema.get("properties"), schema.get("required")
    items = properties.items() if isinstance(properties, Mapping) else ()
    return [(key, value, isinstance(required, list) and key in required) for key, value in items]


class _Grammar:
    """Builds Lark rules. Each method gives an expression, and may add rules that it refers to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self.rules = tokenizer, ["xml_text[lazy]: /(?s:.*)\\n<\\/parameter>\\n/"]
        self._named: dict[tuple[int, int], str] = {}

    def text(self, text: str) -> str:
        return literal(self._tokenizer, text)

    def rule(self, body: str) -> str:
        self.rules.append(f"r{len(self.rules)}: {body}")
        return f"r{len(self.rules) - 1}"

    def json(self, schema: Schema, root: Schema) -> str:
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return self.rule(json_rule({**definitions, **schema}))

    def call(self, calls: formats.CallFormat, name: str, schema: Schema) -> str:
        text = self.text
        if calls is formats.XML_CALLS:
            parameters = " ".join(self._xml(*item, schema) for item in _properties(schema))
            opening = text(f"<tool_call>\n<function={name}>\n")
            return f"{opening} {parameters} " + text("</function>\n</tool_call>")
        if calls is formats.GEMMA.calls:
            arguments = self._gemma_object(schema, schema) if _properties(schema) else '"{}"'
            return f"{text(f'<|tool_call>call:{name}')} {arguments} {text('<tool_call|>')}"
        # JSON Schema allows unlisted keys by default, but a function takes none.
        closed = {"additionalProperties": False} if "properties" in schema else {}
        arguments = self.json({**closed, **schema, "type": "object"}, schema)
        if calls is formats.HARMONY.calls:
            first = f" to=functions.{name}<|channel|>commentary json"
            second = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
            return f"{_either(map(text, (first, second)))} {text('<|message|>')} {arguments}"
        if calls is formats.LLAMA_CALLS:
            return text(f'{{"name": "{name}", "parameters": ') + f' {arguments} "}}"'
        opening = text(f'<tool_call>\n{{"name": "{name}", "arguments": ')
        return f"{opening} {arguments} " + text("}\n</tool_call>")

    def _xml(self, key: str, schema: object, required: bool, root: Schema) -> str:
        choices, value = alternatives(schema, root), "xml_text"
        if all("const" in choice or choice.get("type", "string") != "string" for choice in choices):
            values = (self._plain(choice, root) for choice in choices)
            value = f"{_either(values)} " + self.text("\n</parameter>\n")
        opening = self.text(f"<parameter={key}>\n")
        return f"({opening} {value}){'' if required else '?'}"

    def _plain(self, schema: Schema, root: Schema, quote: str = "") -> str:
        """A value as JSON, but for a fixed string, which has the given quotes."""
        if isinstance(word := schema.get("const"), str):
            return f"{quote} {self.text(word)} {quote}"
        return self.json(schema, root)

    def _gemma(self, schema: object, root: Schema) -> str:
        """A value in Gemma's notation. Its rule is named first, since a schema may hold itself."""
        if (key := (id(schema), id(root))) not in self._named:
            name = self._named[key] = f"g{len(self._named)}"
            choices = [self._gemma_choice(choice, root) for choice in alternatives(schema, root)]
            self.rules.append(f"{name}: {_either(choices)}")
        return self._named[key]

    def _gemma_choice(self, schema: Schema, root: Schema) -> str:
        quote, kind = self.text('<|"|>'), schema.get("type")
        if "const" in schema or kind not in (None, "string", "array", "object"):
            return self._plain(schema, root, quote)
        if kind == "array":
            item = self._gemma(schema.get("items"), root)
            return f'"[" ({item} ("," {item})*)? "]"'
        if kind == "object":
            return self._gemma_object(schema, root)
        return f"{quote} {_TEXT} {quote}" if kind else self._gemma(_ANY, root)

    def _gemma_object(self, schema: Schema, root: Schema) -> str:
        """The template sorts the keys. `rest` follows a member, and `first` begins the object."""
        if not (properties := _properties(schema)):
            member = f"/[\\w-]+:/ {self._gemma(_ANY, root)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        first = rest = '"}"'
        for key, value, required in sorted(properties, key=lambda p: p[0].lower(), reverse=True):
            member = f"{self.text(f'{key}:')} {self._gemma(value, root)} {rest}"
            first = self.rule(member if required else f"{member} | {first}")
            rest = self.rule(f'"," {member}' if required else f'"," {member} | {rest}')
        return f'"{{" {first}'


def answer_constraint(
    tokenizer: Tokenizer, prompt: list[int], tools: Schemas, schema: Schema | None, must_call: bool
) -> AnyConstraint:
    """Holds an answer, after its reasoning, to calls of those tools or else to the schema.

    With no schema, any text may come before the calls, or in their place, unless `must_call`.
    """
    form, grammar = format_of(tokenizer), _Grammar(tokenizer)
    if not tools or not form.calls:
        return after_thinking(Constraint.json(schema or {}), tokenizer, prompt)
    call = grammar.rule(_either(grammar.call(form.calls, *tool) for tool in tools.items()))
    start = calls = f'{call} ("\\n"? {call})*' if form.calls.closer else call
    if not must_call:
        answer = grammar.json(schema, schema) if schema is not None else _TEXT
        if form.channels:
            answer = f"{grammar.text('<|channel|>final<|message|>')} {answer}"
        elif schema is None:  # a brace at the start is all that marks a call of Llama's
            answer = f"{_TEXT} ({calls})?" if form.calls.opener else "/[^{](?s:.*)/"
        start = f"{calls} | {answer}"
    constraint = Constraint.grammar("\n".join([f"start: {start}", *grammar.rules]))
    return after_thinking(constraint, tokenizer, prompt, header=False)
