"""What the APIs share: settings and conversations in, and jobs for the engine out."""

import dataclasses
import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from metalrt import models
from metalrt._server.engine import Job, Update
from metalrt._server.fields import Fields, blaming
from metalrt.models._text.call_grammar import answer_constraint
from metalrt.models._text.formats import AnswerFormat, Tool, ToolCall, schemas_of
from metalrt.models._text.parser import format_of, parser_for
from metalrt.models._text.prompts import Prompt, prepare

MAX_CHOICES = 128  # `n` times the number of prompts
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_SCHEMA = 256 * 1024  # characters of all the schemas that one answer is held to

Json = dict[str, object]


@dataclass
class Chat:
    """A conversation in the form that chat templates take, whichever API it came by.

    Attributes:
        required: The tools of which the answer must call one, if any.
        strict: Whether even a call that the model chooses to make must fit its schema.
        schema: The JSON schema of an answer that calls no tool, and the field that gave it.
    """

    form: AnswerFormat
    messages: list[Json] = field(default_factory=list)
    variables: Json = field(default_factory=dict)
    effort: str | None = None
    tools: list[Tool] = field(default_factory=list)
    required: list[str] = field(default_factory=list)
    strict: bool = False
    one_call: bool = False
    schema: tuple[Json, str] | None = None

    def say(self, role: str, text: str, **others: object) -> None:
        """Adds a message. Many templates refuse two in a row from the user, and refuse or drop a
        system message that is not the first, so those join the message before.
        """
        last = self.messages[-1]["role"] if self.messages else None
        if (role == "system" and last not in (None, "assistant")) or role == last == "user":
            self.messages[-1]["content"] = f"{self.messages[-1]['content']}\n\n{text}"
        else:
            role = "user" if role == "system" and last else role
            self.messages.append({"role": role, "content": text, **others})

    def answered(self, text: str, reasoning: str, calls: list[ToolCall]) -> None:
        self.messages.append(self.form.message(text, reasoning, calls))

    def offer(self, tool: Fields, schema_key: str) -> None:
        function = {
            "name": tool.need("name", str),
            "description": tool.get("description", str) or "",
            "parameters": tool.get(schema_key, dict) or {"type": "object", "properties": {}},
        }
        if not re.fullmatch(r"[\w.:-]{1,128}", tool.need("name", str)):
            tool.refuse("name", "must be 1 to 128 letters, digits, or any of _.:-")
        self.tools.append({"type": "function", "function": function})
        self.strict |= bool(tool.get("strict", bool))

    def require(self, choice: Fields, named: bool) -> None:
        """Makes the answer call the tool that `choice` names, or else any tool."""
        offered = list(schemas_of(self.tools))
        self.required = [choice.need("name", str)] if named else offered
        self.one_call |= named
        if not offered or self.required[0] not in offered:
            choice.refuse("name" if named else "tool_choice", "there is no such tool in `tools`")


class Service:
    """The served model. Its methods may run on any thread, and leave the decoder alone."""

    def __init__(
        self, name: str, model: models.Model, tokenizer: models.Tokenizer, context: int
    ) -> None:
        self.name, self.model, self.tokenizer, self.context = name, model, tokenizer, context
        self.form = format_of(tokenizer)

    def samplings(self, body: Fields, count: int) -> list[models.Sampling]:
        """The model's own settings with the request's over them, and a seed for each choice."""
        names = {field.name for field in dataclasses.fields(models.Sampling)} - {"logit_bias"}
        given = {name: body.values[name] for name in names & body.values.keys()}
        if bias := body.get("logit_bias", dict):
            with blaming("logit_bias"):
                given["logit_bias"] = {int(token): value for token, value in bias.items()}
            self.check_tokens(body, "logit_bias", list(map(int, bias)))
        if given.get("top_k") == -1:  # which other servers take for "off"
            given["top_k"] = None
        for name, value in given.items():
            with blaming(name):
                models.Sampling(**{name: value})  # type: ignore[arg-type]
        sampling = dataclasses.replace(self.model.sampling, **given)  # type: ignore[arg-type]
        if (seed := sampling.seed) is None:
            return [sampling] * count
        return [dataclasses.replace(sampling, seed=(seed + i) % 2**64) for i in range(count)]

    def check_tokens(self, body: Fields, key: str, ids: list[int]) -> None:
        if not all(type(token) is int and 0 <= token < self.model.vocabulary for token in ids):
            body.refuse(key, f"a token must be from 0 to {self.model.vocabulary - 1}")

    def prompt(self, body: Fields, chat: Chat) -> Prompt:
        body.unsupported({"chat_template": None})
        variables = chat.variables | (body.get("chat_template_kwargs", dict) or {})
        if reserved := variables.keys() & {"messages", "tools", "chat_template"}:
            body.refuse("chat_template_kwargs", f"cannot set {min(reserved)}")
        if not (template := self.tokenizer.chat_template):
            body.refuse("messages", "this model has no chat template; use /v1/completions")
        # Some templates raise on an effort that they do not list. gpt-oss's prints any.
        if chat.effort and (self.form.channels or re.search(f"['\"]{chat.effort}['\"]", template)):
            variables.setdefault("reasoning_effort", chat.effort)
        if chat.tools:
            if not self.form.calls:
                known = "those of Qwen, Llama 3, Gemma 4 and gpt-oss"
                body.refuse("tools", f"this model's chat template writes no calls like {known}")
            variables["tools"] = chat.tools
        with blaming("messages"):
            try:
                return prepare(self.tokenizer, chat.messages, variables, limit=self.context - 1)
            except TypeError as error:  # a variable that the template never reads
                body.refuse("chat_template_kwargs", str(error))

    def jobs(
        self,
        body: Fields,
        chat: Chat,
        max_tokens: int | None,
        stop: list[str],
        count: int = 1,
        logprobs: int | None = None,
    ) -> list[Job]:
        samplings, constraint = self.samplings(body, count), None
        prompt = self.prompt(body, chat)
        if chat.required or chat.schema or (chat.strict and chat.tools):
            schemas = dict(schemas_of(chat.tools))
            schemas = {name: schemas[name] for name in chat.required or schemas}
            schema, blamed = chat.schema or (None, "tools")
            with blaming(blamed):
                if len(json.dumps([schemas, schema])) > MAX_SCHEMA:
                    raise ValueError(f"the schemas are over {MAX_SCHEMA} characters")
                constraint = answer_constraint(
                    self.tokenizer, prompt.ids, schemas, schema, bool(chat.required)
                )
        return [
            Job(
                prompt.ids,
                min(max_tokens or self.context, self.context),
                sampling,
                prompt.stream(stop),
                logprobs,
                parser_for(self.tokenizer, prompt.ids, chat.tools),
                constraint,
                one_call=chat.one_call,
            )
            for sampling in samplings
        ]


def stop_strings(body: Fields, key: str) -> list[str]:
    given = body.values.get(key, [])
    stops = given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS or any(type(s) is not str or len(s) > MAX_STOP_LENGTH for s in stops):
        body.refuse(key, f"must be up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    return [str(stop) for stop in stops if stop]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Reply(ABC):
    """One request of one API: its jobs, and their results as a stream's events or as a whole.

    The constructor reads the request, and raises ApiError for a bad one.
    """

    jobs: list[Job]

    def __init__(self, service: Service, body: Fields) -> None:
        self._service, self._model = service, body.need("model", str)
        self.streams = bool(body.get("stream", bool))

    def counts(self) -> tuple[int, int, int]:
        """The tokens of the prompts, how many of those were cached, and the answers' tokens."""
        firsts = {id(job.ids): job for job in reversed(self.jobs)}.values()
        prompts, cached = sum(len(job.ids) for job in firsts), sum(job.cached for job in firsts)
        return prompts, cached, sum(job.generated for job in self.jobs)

    @abstractmethod
    def whole(self, updates: Mapping[Job, Update]) -> Json:
        """The body of an answer that is not streamed, from each job's updates joined in one."""

    @abstractmethod
    def opening(self) -> Iterator[Json]:
        """The events before any update's."""

    @abstractmethod
    def events(self, update: Update) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json | str]:
        """The events after the last update's."""
