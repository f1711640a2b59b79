"""Clients that leave, stall or crowd in, and a server that is told to stop."""

import contextlib
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from socket import SO_SNDBUF, SOL_SOCKET

import anthropic
import openai
import psutil
import pytest

import metalrt
from metalrt import models
from metalrt._server import app
from tests.models import checkpoints
from tests.server.support import HELLO, server_process, until

SERVE = [sys.executable, "-m", "metalrt", "serve", "--model"]
LONG = [{"role": "user", "content": "1 " * 7000}]


def endless(folder, **others):
    """A request whose answer never meets a stop token."""
    banned = {str(token): -100 for token in models.load_tokenizer(folder).stop_tokens}
    return {"model": "m", "messages": HELLO, "logit_bias": banned, "max_tokens": 16000, **others}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "answer"])
def test_a_client_that_leaves_frees_its_sequence_within_two_steps(poet, stage, path, stream):
    engine, request = poet.engine, endless(poet.folder)
    with poet.stepping() as run, contextlib.ExitStack() as others:
        for count in range(1, 3 if stage == "queued" else 2):
            others.callback(poet.send(path, request).close)
            while len(engine.running) < count:
                run(1)
        before, messages = set(engine.running), LONG if stage == "prefill" else HELLO
        connection = poet.send(path, request | {"messages": messages, "stream": stream})
        while not (new := {*engine.running, *engine.waiting} - before):
            run(1)
        (job,) = new
        run(3)
        assert (job in engine.waiting, job.generated > 0) == (stage == "queued", stage == "answer")
        connection.close()
        until(lambda: job.cancelled)
        run(2)
        assert (set(engine.running), engine.waiting) == (before, [])
    until(lambda: not engine.running)


def test_a_client_that_stops_reading_stalls_nobody(poet):
    request = endless(poet.folder, stream=True, top_logprobs=20, max_tokens=3000)
    with contextlib.closing(poet.send("/v1/chat/completions", request)) as connection:
        until(lambda: poet.server.server_state.connections)
        for protocol in list(poet.server.server_state.connections):
            protocol.transport.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_SNDBUF, 4096)
        until(lambda: any(p.flow.write_paused for p in list(poet.server.server_state.connections)))
        assert poet.chat().choices[0].finish_reason == "stop"
        until(lambda: not poet.engine.running)
        assert connection.getresponse().read().count(b'"top_logprobs"') == 3000


def test_a_stream_is_kept_alive_during_a_long_prefill(poet, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE", 0.01)
    request = {"model": "m", "messages": HELLO, "max_tokens": 100, "stream": True}
    with poet.stepping():
        chunks, events = poet.chat(stream=True), poet.message(stream=True)
        for path in ("/v1/chat/completions", "/v1/messages"):
            with contextlib.closing(poet.send(path, request)) as connection:
                lines = connection.getresponse()
                assert all(b": keep-alive\n" in lines for _ in range(3))
    assert [chunk.choices[0].finish_reason for chunk in chunks][-1] == "stop"
    assert [event.type for event in events][-1] == "message_stop"


def test_one_failure_ends_no_other_request(poet, monkeypatch):
    def step(real=poet.engine._decoder.step):
        for job, sequence in poet.engine.running.items():
            if job.max_tokens == 77 and job.generated:
                error = metalrt.MetalRTError("the logits are not finite")
                error.sequence = sequence
                raise error
        return real()

    monkeypatch.setattr(poet.engine._decoder, "step", step)
    with poet.chat(**endless(poet.folder, stream=True)) as neighbour:
        with pytest.raises(openai.InternalServerError, match="not finite"):
            poet.chat(max_tokens=77)
        with pytest.raises(anthropic.APIError, match="not finite"):
            list(poet.message(max_tokens=77, thinking={"type": "adaptive"}, stream=True))
        assert len(poet.engine.running) == 1 and next(neighbour)
    until(lambda: not poet.engine.running)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_streams_and_the_process(poet, number):
    with server_process([*SERVE, poet.folder]) as (child, served, log):
        request = endless(poet.folder, stream=True, top_logprobs=20)
        stalled = served.send("/v1/chat/completions", request)
        stream = served.chat(**request)
        next(stream)
        child.send_signal(number)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert child.wait(60) == 0
        stalled.close()
        line = r"POST /v1/chat/completions 503: prompt \d+ \(\d+ cached\), answer \d+, [\d.]+ s\n"
        assert re.fullmatch(f"({line}){{2}}", log.result())


def _expected(model, messages, count):
    """The library's greedy answer, and its length, up to a near tie that a batch may round."""
    sequence = model.decoder(context=512).sequence()
    tokens = list(sequence.generate(model.tokenizer.chat(messages), count, logprobs=2))
    gaps = [max(entry.top.values()) - min(entry.top.values()) for entry in sequence.logprobs]
    tokens = tokens[: next((i for i, gap in enumerate(gaps) if i and gap < 2e-3), count)]
    stream = model.tokenizer.stream()
    pieces = [stream.push(token) for token in tokens if token not in model._stop_tokens]
    return "".join(pieces) + stream.finish(), len(tokens)


@pytest.mark.slow
def test_64_clients_on_4_sequences_of_which_a_third_leave():
    folder = checkpoints.tiny("qwen3_5", tokenizer=True)
    model, rng = models.load(folder), random.Random(0)
    system = {"role": "system", "content": "The sky is blue. " * 8}
    chats = [[system, {"role": "user", "content": f"{i} " * rng.randint(1, 40)}] for i in range(64)]
    expected = [_expected(model, chat, 16) for chat in chats]
    assert len(set(expected)) > 48

    # With the least memory, a full context needs every page, and clients are often set aside.
    memory = f"--memory={model._decoder_bytes(4, 512)[0] / 1e9:.9f}"
    with server_process([*SERVE, folder, "--sequences=4", memory]) as (child, served, log):

        def client(i, stream, leaves_after):
            text, count = expected[i]
            if leaves_after is not None:
                request = endless(folder, messages=chats[i], stream=stream, max_tokens=300)
                with contextlib.closing(served.send("/v1/chat/completions", request)) as connection:
                    if stream and leaves_after:
                        connection.getresponse().read(leaves_after)
            elif stream:
                chunks = served.chat(chats[i], max_tokens=count, stream=True)
                assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
            else:
                assert "".join(b.text for b in served.message(chats[i], count).content) == text

        def idle():
            return '"running":0,"waiting":0' in served.raw("/health", None, method="GET")[1]

        process, sizes = psutil.Process(child.pid), []
        for _ in range(5):
            streams = [rng.random() < 0.5 for _ in chats]
            leaving = [rng.choice([0, 1, 999]) if rng.random() < 1 / 3 else None for _ in chats]
            with ThreadPoolExecutor(64) as pool:
                list(pool.map(client, range(64), streams, leaving))
            until(idle)
            sizes.append(process.memory_info().rss)
        assert sizes[-1] - sizes[1] < 8e6
        full = served.complete([[i] * 511 for i in range(10, 14)], max_tokens=1)
        assert full.usage.total_tokens == 4 * 512
        child.terminate()
        assert child.wait(60) == 0 and "Traceback" not in log.result()
