"""What the routes answer, through both APIs' own packages, against the library."""

import json
import math

import numpy as np
import pytest

import metalrt
from metalrt import models
from tests.models import checkpoints
from tests.server.support import HELLO, THINKING, anthropic_answers, openai_answers, serving

LINE = "Low water, café 🦙."
RULES = " ".join(f"Rule {i}." for i in range(60))


def test_a_stream_ends_with_the_totals_of_the_whole_answer(poet):
    poet.chat()
    whole, streamed = openai_answers(poet)
    for answer in (whole, streamed):
        (choice,) = answer.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm", LINE)
        assert (answer.model, choice.finish_reason) == ("any", "stop")
    assert streamed.usage == whole.usage
    assert whole.usage.completion_tokens_details.reasoning_tokens == len(["Hm", "\n", "</think>"])
    assert whole.usage.prompt_tokens == len(models.load_tokenizer(poet.folder).chat(HELLO))
    assert all(chunk.choices and not chunk.usage for chunk in poet.chat(stream=True))


def test_anthropics_input_counts_add_up_to_the_prompt(poet):
    request = {"system": [{"type": "text", "text": RULES}], "thinking": THINKING}
    count = poet.anthropic.messages.count_tokens(model="any", messages=HELLO, **request)
    ids = models.load_tokenizer(poet.folder).chat([{"role": "system", "content": RULES}, *HELLO])
    for answer in anthropic_answers(poet, **request):
        usage = answer.usage
        cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        assert usage.input_tokens + cached == count.input_tokens == len(ids)
        assert (answer.content[0].thinking, answer.content[1].text) == ("Hm", LINE)
        assert answer.stop_reason == "end_turn"
    assert cached > len(ids) - 64


def test_a_billing_header_does_not_spoil_the_cache(poet):
    for turn in range(2):
        texts = (f"x-anthropic-billing-header: cch={turn};", f"Mind these. {RULES}")
        usage = poet.message(system=[{"type": "text", "text": text} for text in texts]).usage
    assert usage.input_tokens < 64 < usage.cache_read_input_tokens


def test_a_system_message_in_mid_conversation_reaches_the_model(poet):
    chat = [*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    without = poet.chat(chat).usage.prompt_tokens
    for at in (1, 2, 3):
        messages = [*chat[:at], {"role": "system", "content": RULES}, *chat[at:]]
        answer = poet.chat(messages)
        assert answer.choices[0].message.content == LINE
        assert answer.usage.prompt_tokens > without + 60
        assert poet.message(messages, thinking=THINKING).content[1].text == LINE


def test_stop_strings_and_limits(poet):
    for answer in openai_answers(poet, stop=["w water", "café"]):
        assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (
            "Lo",
            "stop",
        )
    for answer in anthropic_answers(poet, stop_sequences=["w water"], thinking=THINKING):
        assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", "w water")
        assert answer.content[1].text == "Lo"
    for answer in openai_answers(poet, max_completion_tokens=2):
        assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 2)
    assert poet.message(max_tokens=2, thinking=THINKING).stop_reason == "max_tokens"


def test_thinking_can_be_turned_off_and_an_answer_begun(poet):
    tokenizer = models.load_tokenizer(poet.folder)
    direct = len(tokenizer.chat(HELLO, enable_thinking=False))
    switch = {"chat_template_kwargs": {"enable_thinking": False}}
    assert poet.chat(extra_body=switch).usage.prompt_tokens == direct
    assert poet.chat(reasoning_effort="none").usage.prompt_tokens == direct
    assert poet.anthropic.messages.count_tokens(model="m", messages=HELLO).input_tokens == direct
    begun = {"role": "assistant", "content": "<think>Hm</think>Low water"}
    assert poet.message([*HELLO, begun]).content[0].text == ", café 🦙."


def test_log_probabilities_have_bytes_and_are_always_finite(poet, monkeypatch):
    for answer in openai_answers(poet, logprobs=True, top_logprobs=3):
        entries = answer.choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode().endswith(f"\n\n{LINE}")
        assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].token == e.token for e in entries)

    def impossible(sequence, real=models.Sequence.logprobs.fget):
        return [entry._replace(logprob=-math.inf, top={5: -math.inf}) for entry in real(sequence)]

    monkeypatch.setattr(models.Sequence, "logprobs", property(impossible))
    chat = poet.raw("/v1/chat/completions", {"model": "", "messages": HELLO, "top_logprobs": 1})
    plain = poet.raw("/v1/completions", {"model": "", "prompt": "Hi", "logprobs": 1, "echo": True})
    for status, text in (chat, plain):
        assert status == 200 and "-9999" in text
        json.loads(text, parse_constant=pytest.fail)


def test_the_model_is_listed_for_both_packages(poet):
    for client in (poet.openai, poet.anthropic):
        (model,) = client.models.list()
        type(model).model_validate(model.to_dict())
        assert model.id == str(poet.folder)
        assert client.models.retrieve("other").id == "other"
    assert json.loads(poet.raw("/health", None, method="GET")[1])["status"] == "ok"


def test_answers_are_the_librarys(dev):
    folder = checkpoints.tiny("qwen3_5", tokenizer=True)
    model = models.load(folder, device=dev)
    settings = {"temperature": 0.9, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1.0}
    with serving(folder, f"--device={dev.kind}", "--sequences=1", "--context=64") as served:
        answer = served.chat(n=2, seed=5, max_tokens=6, logit_bias={"70": 3}, **settings)
    for choice in answer.choices:
        sampling = models.Sampling(seed=5 + choice.index, logit_bias={70: 3}, **settings)
        assert choice.message.content == "".join(model.generate(HELLO, 6, sampling, context=64))
    assert answer.usage.prompt_tokens == len(model.tokenizer.chat(HELLO))


def test_echoed_log_probabilities_are_transformers():
    tokens, logits = checkpoints.expected("qwen3_5")
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    with serving(checkpoints.tiny("qwen3_5", tokenizer=True)) as served:
        options = {"echo": True, "logprobs": 1, "temperature": 0}
        short, long = served.complete([tokens, tokens * 7], max_tokens=1, **options).choices
        chunks = served.complete(tokens, max_tokens=0, stream=True, **options)
        streamed = [x for chunk in chunks for x in chunk.choices[0].logprobs.token_logprobs]
        (text,) = served.complete("<|im_start|>é sky", max_tokens=3, **options).choices
        plain = served.complete("<|im_start|>é sky", max_tokens=3, temperature=0).choices[0]
        full = served.message([{"role": "user", "content": "1" * 490}], 100)
    assert (len(streamed), len(long.logprobs.tokens)) == (45, 45 * 7 + 1)
    for values in (short.logprobs.token_logprobs, long.logprobs.token_logprobs, streamed):
        assert values[0] is None and None not in values[1:]
        np.testing.assert_allclose(values[1:45], expected[range(44), tokens[1:]], atol=1e-3)
    best = [max(top.values()) for top in short.logprobs.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(axis=1), atol=1e-3)
    assert text.text == "<|im_start|>é sky" + plain.text
    assert text.logprobs.text_offset[:4] == [0, 12, 13, 13]
    assert full.stop_reason == "model_context_window_exceeded"


def test_the_context_is_the_trained_one_as_far_as_memory_allows(poet, monkeypatch):
    def sizes(*options):
        with serving(poet.folder, *options) as served:
            assert served.chat().choices[0].message.content == LINE
            (model,) = served.anthropic.models.list()
            return model.max_input_tokens, served.engine._decoder.memory

    assert sizes()[0] == 32768
    context, memory = sizes("--memory=0.002")
    assert 1000 < context < 32768 and 1.9e6 < memory <= 2e6
    monkeypatch.setattr(metalrt.Device, "_free_bytes", lambda _: 4_000_000)
    assert sizes() == (context, memory)


def test_a_stop_string_cuts_a_round_of_drafts(poet):
    quote = [{"role": "user", "content": f"Say:\n\n{LINE}"}]
    options = {"stop": "water,", "logprobs": True}
    plain = poet.chat(quote, **options)
    with serving(poet.folder, "--draft=lookup", "--context=256") as served:
        for answer in openai_answers(served, quote, **options):
            assert answer.choices[0].message.content == "Low "
            assert answer.usage.completion_tokens == plain.usage.completion_tokens
            assert len(answer.choices[0].logprobs.content) == plain.usage.completion_tokens
        assert served.engine._decoder.stats.accepted
