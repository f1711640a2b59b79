"""Runs `metalrt serve` on a thread of the test's process, on a free port of the loopback."""

import contextlib
import http.client
import json
import queue
import re
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import anthropic
import openai

from metalrt import _cli
from metalrt._server.run import Server
from tests.models.checkpoints.reciter import write_reciter
from tests.models.text.support import template

# For each family: its template, the end of its prompts, and its stop tokens.
FAMILIES = {
    "json": ("Qwen-Qwen3-0.6B", "<|im_start|>assistant\n", ["<|im_end|>"]),
    "xml": ("Qwen3.5-4B", "assistant\n<think>\n", ["<|im_end|>"]),
    "llama": ("meta-llama-Llama-3.1-8B-Instruct", "assistant<|end_header_id|>\n\n", ["<|eot_id|>"]),
    "gemma": ("google-gemma-4-31B-it", "<|turn>model\n", ["<|tool_response>", "<turn|>"]),
    "harmony": (
        "openai-gpt-oss-120b",
        "Hello<|end|><|start|>assistant",
        ["<|call|>", "<|return|>"],
    ),
}
HELLO = [{"role": "user", "content": "Hello"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def reciter(folder, family, answer):
    name, cue, stops = FAMILIES[family]
    return write_reciter(folder / "reciter", template(name), cue, answer, stops)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.002)


class Served:
    """A running server, and each API's own client of it."""

    def __init__(self, port, server=None):
        self.port, self.server, url = port, server, f"http://127.0.0.1:{port}"
        self.engine, self.app = (server._engine, server.config.app) if server else (None, None)
        options = {"api_key": "key", "max_retries": 0, "timeout": 120}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def chat(self, messages=HELLO, model="any", **options):
        return self.openai.chat.completions.create(model=model, messages=messages, **options)

    def complete(self, prompt, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.openai.completions.create(model="any", prompt=prompt, **options)

    def message(self, messages=HELLO, max_tokens=500, **options):
        create = self.anthropic.messages.create
        return create(model="any", messages=messages, max_tokens=max_tokens, **options)

    def send(self, path, body, headers=(), method="POST"):
        """Sends a request, and gives the connection with its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request(method, path, data, dict(headers))
        return connection

    def raw(self, *request, **options):
        with contextlib.closing(self.send(*request, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    @contextlib.contextmanager
    def stepping(self):
        """Holds the decoder before each step. It gives a function that lets some steps run."""
        decoder, asking, allowed = self.engine._decoder, queue.SimpleQueue(), threading.Semaphore(0)
        step, free = decoder.step, threading.Event()

        def held():
            if not free.is_set():
                asking.put(None)
                allowed.acquire()
            return step()

        def run(steps):
            for _ in range(steps):
                asking.get(timeout=60)
                allowed.release()
            until(lambda: not asking.empty())

        with mock.patch.object(decoder, "step", held):
            try:
                yield run
            finally:
                free.set()
                allowed.release()


@contextlib.contextmanager
def serving(model, *options):
    started, run = queue.SimpleQueue(), Server.run

    def announced(server, sockets):
        started.put((server, sockets[0].getsockname()[1]))
        run(server, sockets)

    def command():
        try:
            _cli.main(["serve", f"--model={model}", "--port=0", *options])
        finally:
            started.put(None)

    thread = threading.Thread(target=command, daemon=True)
    with mock.patch.object(Server, "run", announced):
        thread.start()
        server, port = started.get()
    served = Served(port, server)
    try:
        with served.openai, served.anthropic:
            yield served
    finally:
        server.should_exit = True
        thread.join()


@contextlib.contextmanager
def server_process(command, **options):
    """Gives the process, its clients, and the future of all that it logs once it is ready."""
    child = subprocess.Popen([*command, "--port=0"], stderr=subprocess.PIPE, text=True, **options)
    with child, ThreadPoolExecutor(1) as reader:
        try:
            before = ""
            while not (ready := re.search(r"ready at http://127.0.0.1:(\d+)", before)):
                before += (line := child.stderr.readline())
                assert line, before
            yield child, Served(int(ready[1])), reader.submit(child.stderr.read)
        finally:
            child.kill()


def _strictly(answer):
    """The packages build their objects without checking them against their own types."""
    type(answer).model_validate(answer.to_dict(warnings=False))
    return answer


def openai_answers(served, messages=HELLO, **options):
    """One request's answer whole, and as the package puts it together from a stream."""
    whole = _strictly(served.chat(messages, **options))
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in served.chat(messages, stream=True, stream_options=usage, **options):
        list(state.handle_chunk(_strictly(chunk)))
    assert chunk.choices == []
    return whole, state.current_completion_snapshot


def anthropic_answers(served, messages=HELLO, max_tokens=500, **options):
    whole = _strictly(served.message(messages, max_tokens, **options))
    request = {"model": "any", "messages": messages, "max_tokens": max_tokens, **options}
    with served.anthropic.messages.stream(**request) as stream:
        return whole, stream.get_final_message()
