"""Chat templates, run in Jinja's sandbox with the settings and helpers that transformers gives."""

import datetime
import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox
from jinja2 import nodes

from metalrt.models._text.controls import Controls
from metalrt.models._text.formats import AnswerFormat, answer_format
from metalrt.models._text.messages import (
    REASONING_KEYS,
    Message,
    check_shown,
    check_variables,
    plain,
    tidy,
    with_parsed_arguments,
)

# Follows the text that is to be continued. Its space shows whether the template trims that text.
_CUT = "\ud802 "


class _Compiled(NamedTuple):
    template: jinja2.Template
    variables: set[str]


class ChatTemplates:
    """A checkpoint's templates by name, and the named tokens that they use, such as `bos_token`."""

    def __init__(
        self, path: Path, sources: Mapping[str, str], tokens: Mapping[str, str], controls: Controls
    ) -> None:
        self._path, self.sources, self._controls = path, sources, controls
        self._tokens = {name: controls.mark(token) for name, token in tokens.items()}
        self._compiled: dict[str, _Compiled] = {}

    def render(self, messages: object, variables: Mapping[str, object]) -> list[str]:
        """Text and control tokens in turn, text first. All that the caller gave is text."""
        with_tools = variables.get("tools") is not None and "tool_use" in self.sources
        name = "tool_use" if with_tools else "default"
        if name not in self.sources:
            raise ValueError(f"{self._path}: there is no default chat template")
        source = self.sources[name]
        turns = tidy(messages, source, self._markup_to_split(source))
        given = {key: plain(value) for key, value in variables.items()}
        if field := given.pop("continue_final_message", False):
            if given.setdefault("add_generation_prompt", False):
                raise ValueError("chat: continue_final_message rules out add_generation_prompt")
            _leave_open(turns[-1], field if isinstance(field, str) else "content")
        template, known = self._compile(name)
        check_variables(given, known)
        names = {"tools": None, "documents": None, "add_generation_prompt": True, **self._tokens}
        # A few templates need arguments as a string (DeepSeek), or content in parts.
        forms = ([with_parsed_arguments(turn) for turn in turns], turns, plain(messages))
        text = self._run(template, forms, names | given)
        check_shown(turns, source, text)
        if field:
            text, cut, rest = text.partition(_CUT[0])
            if not cut:
                raise ValueError("chat: the template leaves out the message to be continued")
            text = text if rest.startswith(" ") else text.rstrip()
        elif False in (given.get("enable_thinking"), given.get("thinking")):
            prompt = "".join(self._controls.split_marked(text))
            text += self._controls.mark(answer_format(source).skip_thinking(prompt))
        return self._controls.split_marked(text)

    def _markup_to_split(self, source: str) -> AnswerFormat:
        """The markup that a template cannot deal with in an earlier answer's content.

        It may want the reasoning in a field, or look for a control token, which content never has.
        """
        form = answer_format(source)
        closer = form.thinking[1] if form.thinking else ""
        unseen = "reasoning_content" in source or self._controls.mark(closer) != closer
        return form if unseen else AnswerFormat()

    def _run(
        self, template: jinja2.Template, forms: Iterable[object], values: Mapping[str, object]
    ) -> str:
        errors = []
        for messages in forms:
            try:
                return template.render(values, messages=messages)
            except Exception as error:  # a template is a program, and can raise anything
                errors.append(error)
        self._fail(errors[0])

    def _compile(self, name: str) -> _Compiled:
        if name not in self._compiled:
            sandbox = _sandbox()
            sandbox.filters["_mark"] = self._controls.mark
            try:
                tree = sandbox.parse(self.sources[name])
                _mark_controls(tree, self._controls)
                variables = jinja2.meta.find_undeclared_variables(tree)
                self._compiled[name] = _Compiled(sandbox.from_string(tree), variables)
            except Exception as error:
                self._fail(error)
        return self._compiled[name]

    def _fail(self, error: Exception) -> NoReturn:
        cause = str(error).encode(errors="ignore").decode()  # without the marks
        raise ValueError(f"{self._path}: the chat template failed: {cause}") from error


def _mark_controls(tree: nodes.Template, controls: Controls) -> None:
    """Marks those in its literals, and in the constants that it first builds from literals."""
    for constant in tree.find_all(nodes.Const):
        constant.value = controls.mark(constant.value)
    for literal in tree.find_all(nodes.TemplateData):
        literal.data = controls.mark(literal.data)
    stored = [name.name for name in tree.find_all(nodes.Name) if name.ctx != "load"]
    constants: set[str] = set()
    for node in tree.body:
        if isinstance(node, nodes.Assign) and isinstance(target := node.target, nodes.Name):
            read = {name.name for name in node.find_all(nodes.Name) if name is not target}
            if read <= constants and stored.count(target.name) == 1:
                constants.add(target.name)
                node.node = nodes.Filter(node.node, "_mark", [], [], None, None, lineno=node.lineno)


def _leave_open(message: Message, field: str) -> None:
    for key in REASONING_KEYS if field in REASONING_KEYS else (field,):
        if isinstance(text := message.get(key), str):
            message[key] = text + _CUT


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the answers for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _sandbox() -> jinja2.Environment:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML and sorts keys, which no model saw in training.
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox
