"""Anthropic's API: messages, and the count of their tokens."""

import itertools
import json
from collections.abc import Iterator, Mapping

from metalrt._server.engine import Job, Update
from metalrt._server.fields import ApiError, ContextOverflow, Fields
from metalrt._server.service import Chat, Json, Reply, Service, new_id, stop_strings
from metalrt.models._text.formats import ToolCall
from metalrt.models._text.parser import Content, Part, Reasoning, text_of

_SIGNATURE = "metalrt"  # nothing checks it, but some clients drop thinking that has none
_BILLING = "x-anthropic-billing-header:"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# The API's schema has these always present, and null where they do not apply.
_NO_USAGE = dict.fromkeys(
    ["cache_creation", "inference_geo", "output_tokens_details", "server_tool_use", "service_tier"]
)
_NO_ENDING: Json = dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container"])
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    message, kind = str(error), _ERROR_TYPES.get(error.status, "invalid_request_error")
    if isinstance(error, ContextOverflow):
        message = f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def _read_answer(chat: Chat, blocks: list[Fields]) -> None:
    texts, calls = {"text": "", "thinking": ""}, []
    for block in blocks:
        kind = block.choice("type", "text", "thinking", "redacted_thinking", "tool_use")
        if kind == "tool_use":
            name, arguments = block.need("name", str), block.need("input", dict)
            calls.append(ToolCall(name, arguments, block.need("id", str)))
        elif kind in texts:
            texts[kind] += block.need(kind, str)
    chat.answered(texts["text"], texts["thinking"], calls)


def _read_message(chat: Chat, message: Fields) -> None:
    role, blocks = message.choice("role", "user", "assistant", "system"), message.blocks("content")
    if role == "assistant":
        return _read_answer(chat, blocks)
    if not blocks:
        message.refuse("content", "is required")
    for block in blocks:
        if block.choice("type", "text", "tool_result") == "tool_result":
            text = "\n\n".join(block.texts("content"))
            chat.say("tool", text, tool_call_id=block.need("tool_use_id", str))
        else:
            # Agents put reminders after a tool's result. As a turn of the user's, one would make
            # a template drop the reasoning that led to the call.
            aside = bool(chat.messages) and chat.messages[-1]["role"] == "tool"
            reminds = aside and block.need("text", str).startswith("<system-reminder>")
            chat.say("system" if reminds else role, block.need("text", str))


def _read_chat(service: Service, body: Fields) -> Chat:
    body.unsupported({"container": None, "mcp_servers": []})
    chat, system = Chat(service.form), body.texts("system")
    if system and system[0].startswith(_BILLING):
        del system[0]  # it changes with each request, so no turn would find its prefix in the cache
    for text in filter(None, system):
        chat.say("system", text)
    for message in body.parts("messages"):
        _read_message(chat, message)
    if chat.messages and chat.messages[-1]["role"] == "assistant":
        chat.variables["continue_final_message"] = True

    for tool in body.parts("tools"):
        tool.choice("type", "custom", default="custom")
        chat.offer(tool, "input_schema")
    choice = body.part("tool_choice")
    chat.one_call = bool(choice.get("disable_parallel_tool_use", bool))
    if (mode := choice.choice("type", "auto", "none", "any", "tool", default="auto")) == "none":
        chat.tools = []
    elif mode != "auto":
        chat.require(choice if mode == "tool" else body, named=mode == "tool")

    modes, output = ("disabled", "enabled", "adaptive", "between_tools"), body.part("output_config")
    thinking = body.part("thinking").choice("type", *modes, default="disabled")
    chat.variables["enable_thinking"] = thinking != "disabled"
    if "effort" in output.values:
        chat.effort = output.choice("effort", "low", "medium", "high", "xhigh", "max")
    if "format" in output.values:
        chat.schema = output.part("format").need("schema", dict), "output_config.format"
    return chat


def count_tokens(service: Service, body: Fields) -> Json:
    """`/v1/messages/count_tokens`. Far beyond the context, the count is an estimate."""
    try:
        return {"input_tokens": len(service.prompt(body, _read_chat(service, body)).ids)}
    except ContextOverflow as error:
        return {"input_tokens": error.tokens}


def _block(part: Part, empty: bool = False) -> Json:
    """A part as a content block, or as the empty one that opens it in a stream."""
    if isinstance(part, ToolCall):
        call = {"name": part.name, "input": {} if empty else part.arguments}
        return {"type": "tool_use", "id": part.id, "caller": {"type": "direct"}, **call}
    if isinstance(part, Reasoning):
        text, signature = ("", "") if empty else (part.text, _SIGNATURE)
        return {"type": "thinking", "thinking": text, "signature": signature}
    return {"type": "text", "text": "" if empty else part.text, "citations": None}


def _delta(part: Part) -> Json:
    if isinstance(part, ToolCall):
        return {"type": "input_json_delta", "partial_json": json.dumps(part.arguments)}
    kind = "thinking" if isinstance(part, Reasoning) else "text"
    return {"type": f"{kind}_delta", kind: part.text}


class Message(Reply):
    """`/v1/messages`."""

    def __init__(self, service: Service, body: Fields) -> None:
        super().__init__(service, body)
        chat, stop = _read_chat(service, body), stop_strings(body, "stop_sequences")
        body.need("max_tokens", int)
        self._limit = body.count("max_tokens", 1)
        self.jobs = service.jobs(body, chat, self._limit, stop)
        # A client that asked for no thinking takes the first block for the text.
        self._hidden = () if chat.variables["enable_thinking"] else Reasoning
        self._index = -1
        self._open: type[Part] | None = None

    def _usage(self) -> Json:
        prompt, cached, answer = self.counts()
        cache = {"cache_read_input_tokens": cached, "cache_creation_input_tokens": 0}
        return {"input_tokens": prompt - cached, **cache, "output_tokens": answer, **_NO_USAGE}

    def _ending(self) -> Json:
        (job,) = self.jobs
        reason = _STOP_REASONS[job.finish or "stop"]
        if reason == "max_tokens" and job.generated != self._limit:
            reason = "model_context_window_exceeded"
        elif reason == "end_turn" and job.text.stopped is not None:
            return _NO_ENDING | {"stop_reason": "stop_sequence", "stop_sequence": job.text.stopped}
        return _NO_ENDING | {"stop_reason": reason}

    def _message(self, content: list[Json], ending: Json) -> Json:
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, **ending, "usage": self._usage()}

    def _shown(self, update: Update) -> list[Part]:
        return [part for part in update.parts if not isinstance(part, self._hidden)]

    def whole(self, updates: Mapping[Job, Update]) -> Json:
        parts: list[Part] = []
        for kind, run in itertools.groupby(self._shown(updates[self.jobs[0]]), type):
            same = list(run)
            parts += [kind(text_of(same, kind))] if kind in (Content, Reasoning) else same
        return self._message(list(map(_block, parts)), self._ending())

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message([], _NO_ENDING)}

    def events(self, update: Update) -> Iterator[Json]:
        for part in self._shown(update):
            if type(part) is not self._open or isinstance(part, ToolCall):
                yield from self._close_block()
                self._index, self._open = self._index + 1, type(part)
                block = _block(part, empty=True)
                yield {"type": "content_block_start", "index": self._index, "content_block": block}
            yield {"type": "content_block_delta", "index": self._index, "delta": _delta(part)}

    def _close_block(self) -> Iterator[Json]:
        if self._open is Reasoning:
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._index, "delta": delta}
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}

    def closing(self) -> Iterator[Json | str]:
        yield from self._close_block()
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}
