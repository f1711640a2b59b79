"""Times `metalrt serve` beside llama-server, as an agent and a crowd of clients would use them.

    python -m benchmarks.server --llama-server PATH     # by default the one on PATH

Both serve the same file with their own defaults, and take turns. Each row is the round with the
median ratio. Every round has new text, so a server finds in its cache only what that row allows.
"""

import argparse
import contextlib
import http.client
import json
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import metalrt
from benchmarks.checkpoints import chat_file
from benchmarks.timing import median_by
from metalrt import models

_WORDS = (  # one token each
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night"
)
_CLIENTS = 8


def _say(role, rng, words):
    return {"role": role, "content": " ".join(rng.choices(_WORDS.split(), k=words))}


class Client:
    """Asks greedily, with the stop tokens banned, so that every answer has its full length."""

    def __init__(self, port, stops):
        self._port, self._bias = port, dict.fromkeys(map(str, stops), -100)

    @contextlib.contextmanager
    def request(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            yield connection.getresponse()

    def _chat(self, messages, tokens, **others):
        body = {"model": "any", "messages": messages, "max_tokens": tokens, "temperature": 0}
        return self.request("/v1/chat/completions", body | {"logit_bias": self._bias, **others})

    def usage(self, messages, tokens):
        with self._chat(messages, tokens) as response:
            text = response.read()
        assert response.status == 200, text
        return json.loads(text)["usage"]

    def seconds(self, chats, tokens, tokenizer):
        """The time until all of the chats have their answers, asked at once."""
        started = time.perf_counter()
        with ThreadPoolExecutor(len(chats)) as pool:
            usages = list(pool.map(self.usage, chats, [tokens] * len(chats)))
        seconds = time.perf_counter() - started
        for chat, usage in zip(chats, usages, strict=True):
            counts = usage["prompt_tokens"], usage["completion_tokens"]
            assert counts == (len(tokenizer.chat(chat)), tokens), usage
        return seconds

    def stream(self, messages, tokens):
        with self._chat(messages, tokens, stream=True) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    delta = json.loads(line[6:])["choices"][0]["delta"]
                    if text := delta.get("reasoning_content") or delta.get("content"):
                        yield text


@contextlib.contextmanager
def _served(command, stops):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    client = Client(port, stops)
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen([*command, "--port", str(port)], stdout=log, stderr=log)
        try:
            while child.poll() is None:
                with contextlib.suppress(ConnectionError), client.request("/health") as response:
                    if response.status == 200:
                        break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(f"{command[0]} ended early:\n{log.read()[-2000:]}")
            yield client
        finally:
            child.terminate()
            child.wait()


def _rows(rng, system_tokens):
    """Each row's name, its target, its chats and the tokens of each answer, in the order to ask."""
    system = _say("system", rng, system_tokens)
    first = [system, _say("user", rng, 40)]
    later = [*first, _say("assistant", rng, 45), _say("user", rng, 45)]
    yield "The first turn, to its first token", 2.5, [first], 1
    yield "A later turn, with 100 new tokens", 5, [later], 1
    yield "A new chat under that system prompt", 5, [[system, _say("user", rng, 40)]], 1
    crowd = [[_say("user", rng, 60)] for _ in range(_CLIENTS)]
    yield f"{_CLIENTS} clients, 60 words in and 48 tokens out", 3, crowd, 48


def _token_seconds(pieces, tokens):
    """The time of a token after the first."""
    times = [time.perf_counter() for _ in pieces]
    assert len(times) > 0.8 * tokens, "too few tokens had text of their own"
    return (times[-1] - times[0]) / (tokens - 1)


def _measure(model, clients, options):
    """For each row and its target, our time and the other's in every round."""
    rng, times = random.Random(0), {}
    greedy = models.Sampling(logit_bias=dict.fromkeys(model._stop_tokens, -100))
    for client in clients:
        client.usage([_say("user", rng, 60)], 4)
    for _ in range(options.rounds):
        for name, target, chats, tokens in _rows(rng, options.system_tokens):
            pair = [client.seconds(chats, tokens, model.tokenizer) for client in clients]
            times.setdefault((name, target), []).append(pair)
        chat, tokens = [_say("user", rng, 10)], options.streamed_tokens
        streams = clients[0].stream(chat, tokens), model.generate(chat, tokens, greedy)
        name = "A streamed token, against the library"
        target = 0.95 if metalrt.device().kind == "cpu" else 0.8
        times.setdefault((name, target), []).append([_token_seconds(s, tokens) for s in streams])
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--llama-server", default=shutil.which("llama-server"), help="default: the one on PATH")
    add("--no-peer", action="store_true", help="time metalrt alone")
    add("--model", default="Qwen3.5-0.8B", help="a shape of checkpoints.py, or SmolLM2-135M")
    add("--kind", default="Q4_K")
    add("--context", help="for both servers; default: their own")
    add("--rounds", type=int, default=3)
    add("--system-tokens", type=int, default=3000)
    add("--streamed-tokens", type=int, default=128)
    options, dev = parser.parse_args(), metalrt.device()
    if not options.llama_server and not options.no_peer:
        parser.error("there is no llama-server on PATH; give --llama-server or --no-peer")

    path = chat_file(options.model, options.kind)
    model, threads = models.load(path), str(dev._registry.target.cores)
    ours = [sys.executable, "-m", "metalrt", "serve", "--model", path]
    theirs = [options.llama_server, "--model", path, *["--threads", threads] * (dev.kind == "cpu")]
    if options.context:
        ours += ["--context", options.context]
        theirs += ["--ctx-size", options.context]
    with contextlib.ExitStack() as stack:
        commands = [ours] if options.no_peer else [ours, theirs]
        clients = [stack.enter_context(_served(line, model._stop_tokens)) for line in commands]
        times = _measure(model, clients, options)

    print(f"{options.model} {options.kind} on {dev.name} ({dev.architecture})\n")
    print("| Row | metalrt serve | Peer | Ratio | Target |\n|---|--:|--:|--:|--:|")
    for (name, target), pairs in times.items():
        our, *other = median_by(lambda pair: pair[-1] / pair[0], sorted(pairs))
        peer = f"{other[0]:.3g} s | {other[0] / our:.2f}" if other else " | "
        print(f"| {name} | {our:.3g} s | {peer} | {target} |")


if __name__ == "__main__":
    main()
