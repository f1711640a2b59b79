"""OpenAI's API: chat completions, and the older completions of plain text."""

import json
import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Mapping

from metalrt._server.engine import Job, Update
from metalrt._server.fields import ApiError, ContextOverflow, Fields, blaming
from metalrt._server.service import MAX_CHOICES, Chat, Json, Reply, Service, new_id, stop_strings
from metalrt.models._decoding.lanes import MOST_TOP
from metalrt.models._decoding.request import TokenLogprob
from metalrt.models._text.formats import ToolCall, schemas_of
from metalrt.models._text.parser import Content, Reasoning, text_of
from metalrt.models._text.prompts import spelt_out

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
# OpenAI's settings that would change the answer, and other servers', each with its harmless value.
_UNSUPPORTED: Json = {
    **dict.fromkeys(["audio", "functions", "function_call", "moderation", "web_search_options"]),
    **dict.fromkeys(["grammar", "json_schema", "guided_json", "structured_outputs"]),
    **{"modalities": ["text"], "verbosity": "medium", "ignore_eos": False, "min_tokens": 0},
}


def error_body(error: ApiError) -> Json:
    message, code = str(error), _ERROR_CODES.get(error.status)
    if isinstance(error, ContextOverflow):
        code = "context_length_exceeded"
        message = (
            f"This model's maximum context length is {error.limit + 1} tokens. However, your "
            f"{error.field} resulted in {error.tokens} tokens."
        )
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": error.field, "code": code}}


def _finite(logprob: float) -> float:
    return float(logprob) if math.isfinite(logprob) else _IMPOSSIBLE


class _Choices(Reply):
    """What both routes share: an envelope around a list of choices, and the usage."""

    _prefix: str
    _objects: tuple[str, str]  # of a whole answer, and of a chunk

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.unsupported(_UNSUPPORTED)
        self._bytes = service.tokenizer._token_bytes
        self._count = body.count("n", 1, MAX_CHOICES) or 1
        self._with_usage = body.part("stream_options").get("include_usage", bool)
        self._head = {"id": new_id(self._prefix), "created": int(time.time()), "model": self._model}

    @abstractmethod
    def _content(self, update: Update) -> Json:
        """A choice's text and log-probabilities."""

    def _spelling(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    def _choice(self, update: Update) -> Json:
        finish = update.job.finish if update.ended else None
        return {
            "index": self.jobs.index(update.job),
            "finish_reason": finish,
            **self._content(update),
        }

    def _envelope(self, choices: list[Json], with_usage: bool = False) -> Json:
        envelope = {**self._head, "object": self._objects[self.streams], "choices": choices}
        if not with_usage:
            return envelope
        prompt, cached, answer = self.counts()
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": sum(j.reasoned for j in self.jobs)},
        }
        return envelope | {"usage": usage}

    def whole(self, updates: Mapping[Job, Update]) -> Json:
        return self._envelope([self._choice(updates[job]) for job in self.jobs], with_usage=True)

    def opening(self) -> Iterator[Json]:
        return (self._envelope([self._choice(Update(job))]) for job in self.jobs)

    def events(self, update: Update) -> Iterator[Json]:
        yield self._envelope([self._choice(update)])

    def closing(self) -> Iterator[Json | str]:
        if self._with_usage:
            yield self._envelope([], with_usage=True)
        yield "[DONE]"


def _read_message(chat: Chat, message: Fields) -> None:
    role = message.choice("role", "system", "developer", "user", "assistant", "tool")
    text = "".join(message.texts("content"))
    if role == "assistant":
        message.unsupported({"function_call": None, "audio": None})
        calls = []
        for call in message.parts("tool_calls"):
            function = call.part("function")
            try:
                arguments = Fields(json.loads(function.need("arguments", str) or "{}"))
            except (ValueError, RecursionError, ApiError):
                function.refuse("arguments", "must be a string that holds a JSON object")
            calls.append(
                ToolCall(function.need("name", str), arguments.given, call.get("id", str) or "")
            )
        reasoning = message.get("reasoning_content", str) or message.get("reasoning", str)
        chat.answered(text, reasoning or "", calls)
    elif "content" not in message.values:
        message.refuse("content", "is required")
    elif role == "tool":
        chat.say(role, text, tool_call_id=message.get("tool_call_id", str))
    else:
        chat.say("system" if role == "developer" else role, text)


def _read_tools(chat: Chat, body: Fields) -> None:
    for tool in body.parts("tools"):
        chat.offer(tool.part(tool.choice("type", "function")), "parameters")
    chat.one_call = body.get("parallel_tool_calls", bool) is False
    if not isinstance(body.values.get("tool_choice"), dict):
        mode = body.choice("tool_choice", "auto", "none", "required", default="auto")
    elif body.part("tool_choice").choice("type", "function", "allowed_tools") == "function":
        return chat.require(body.part("tool_choice").part("function"), named=True)
    else:
        allowed = body.part("tool_choice").part("allowed_tools")
        names = {tool.part("function").need("name", str) for tool in allowed.parts("tools")}
        chat.tools = [tool for tool in chat.tools if names & schemas_of([tool]).keys()]
        mode = allowed.choice("mode", "auto", "required")
    if mode == "none":
        chat.tools = []
    elif mode == "required":
        chat.require(body, named=False)


def _read_chat(service: Service, body: Fields) -> Chat:
    chat, form = Chat(service.form), body.part("response_format")
    for message in body.parts("messages"):
        _read_message(chat, message)
    _read_tools(chat, body)
    kind = form.choice("type", "text", "json_object", "json_schema", default="text")
    if kind == "json_object":
        chat.schema = {"type": "object"}, "response_format"
    elif kind == "json_schema":
        chat.schema = form.part(kind).need("schema", dict), "response_format"
    if "reasoning_effort" in body.values:
        chat.effort = body.choice("reasoning_effort", *_EFFORTS)
        chat.variables["enable_thinking"] = chat.effort != "none"
    if body.get("continue_final_message", bool):
        chat.variables["continue_final_message"] = True
    return chat


class ChatCompletion(_Choices):
    """`/v1/chat/completions`."""

    _prefix, _objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        top = body.count("top_logprobs", 0, MOST_TOP) or 0
        logprobs = top if top or body.get("logprobs", bool) else None
        limit = body.count("max_completion_tokens", 1) or body.count("max_tokens", 1)
        stop = stop_strings(body, "stop")
        self.jobs = service.jobs(
            body, _read_chat(service, body), limit, stop, self._count, logprobs
        )
        self._calls: dict[Job, int] = {}

    def _content(self, update: Update) -> Json:
        job, text = update.job, text_of(update.parts, Content)
        message: Json = {}
        if not self.streams:
            content = text or (None if job.calls else "")
            message = {"role": "assistant", "content": content, "refusal": None, "annotations": []}
        elif job not in self._calls:
            message = {"role": "assistant", "content": ""}
        elif text:
            message = {"content": text}
        if reasoning := text_of(update.parts, Reasoning):
            message["reasoning_content"] = reasoning
        self._calls.setdefault(job, 0)
        if calls := [self._call(job, part) for part in update.parts if isinstance(part, ToolCall)]:
            message["tool_calls"] = calls
        stops = self._service.model._stop_tokens
        entries = [self._entry(entry) for entry in update.logprobs if entry.token not in stops]
        logprobs = None if job.logprobs is None else {"content": entries, "refusal": None}
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _call(self, job: Job, call: ToolCall) -> Json:
        index = {"index": self._calls[job]} if self.streams else {}
        self._calls[job] += 1
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {**index, "id": call.id, "type": "function", "function": function}

    def _entry(self, entry: TokenLogprob) -> Json:
        top = [self._token(token, logprob) for token, logprob in entry.top.items()]
        return self._token(entry.token, entry.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        data = list(self._bytes(token))
        return {"token": self._spelling(token), "bytes": data, "logprob": _finite(logprob)}


class Completion(_Choices):
    """`/v1/completions`. There is no template, so a prompt may spell out control tokens."""

    _prefix, _objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        body.unsupported({"suffix": "", "best_of": self._count, "response_format": None})
        given = body.values.get("prompt")
        batched = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts = body.need("prompt", list) if batched else [given]
        if len(prompts) * self._count > MAX_CHOICES:
            body.refuse("prompt", f"its number times `n` is over {MAX_CHOICES}")
        echo, logprobs = bool(body.get("echo", bool)), body.count("logprobs", 0, MOST_TOP)
        limit, stop = body.count("max_tokens", 0), stop_strings(body, "stop")
        limit = min(16 if limit is None else limit, service.context)
        samplings, self.jobs = service.samplings(body, self._count), []
        self._echoes: dict[Job, str] = {}
        self._offsets: dict[Job, int] = {}
        for prompt in prompts:
            ids = self._ids(body, prompt, service.context - bool(limit))
            text = prompt if isinstance(prompt, str) else service.tokenizer.decode(ids)
            for sampling in samplings:
                job = Job(ids, limit, sampling, service.tokenizer.stream(stop), logprobs)
                job.scores_prompt = echo and logprobs is not None
                self.jobs.append(job)
                self._echoes[job] = text if echo else ""
                self._offsets[job] = len(text) - echo * sum(map(self._characters, ids))

    def _ids(self, body: Fields, prompt: object, limit: int) -> list[int]:
        if isinstance(prompt, str):
            with blaming("prompt"):
                prompt = spelt_out(self._service.tokenizer, prompt, limit)
        if not isinstance(prompt, list) or not prompt:
            body.refuse("prompt", "must be some text or tokens, or a list of those")
        if len(prompt) > limit:
            raise ContextOverflow("prompt", len(prompt), limit)
        self._service.check_tokens(body, "prompt", prompt)
        return prompt

    def _characters(self, token: int) -> int:
        """How many characters begin in a token: its bytes but for UTF-8's continuations."""
        return sum(byte & 0xC0 != 0x80 for byte in self._bytes(token))

    def _top(self, entry: TokenLogprob) -> dict[str, float]:
        """The best tokens and the chosen one. Of two that are spelt alike, the likelier stays."""
        top: dict[str, float] = {}
        for token, logprob in [*entry.top.items(), (entry.token, entry.logprob)]:
            top.setdefault(self._spelling(token), _finite(logprob))
        return top

    def _content(self, update: Update) -> Json:
        job, entries, offsets = update.job, update.logprobs, []
        text = self._echoes.pop(job, "") + text_of(update.parts, Content)
        if job.logprobs is None:
            return {"text": text, "logprobs": None}
        for entry in entries:
            offsets.append(max(self._offsets[job], 0))
            self._offsets[job] += self._characters(entry.token)
        # Nothing comes before a prompt's first token, so it has no probability.
        known = [None if math.isnan(entry.logprob) else entry for entry in entries]
        logprobs = {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [entry and _finite(entry.logprob) for entry in known],
            "top_logprobs": [entry and self._top(entry) for entry in known],
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}
