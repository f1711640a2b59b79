"""Chats and tool loops under Qwen3.5's template compute at most 96 of their old tokens again."""

import itertools

import numpy as np
import pytest
import tokenizers

import metalrt
from metalrt import models
from metalrt._cli import shapes
from metalrt.models._load import random_network
from metalrt.models._prefix import common_length
from tests.models.text.support import smol_folder, template
from tests.models.text.test_folder import TOOL

VOCABULARY = 49_216
CALL = {"function": {"name": "weather", "arguments": {"city": "Bern"}}}
_SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64}
CONFIGS = {
    "hybrid": shapes.TINY | _SMALL,
    "windowed": {
        key: x for key, x in shapes.TINY.items() if key.startswith(("num", "inter", "tie"))
    }
    | _SMALL
    | {"model_type": "mistral", "sliding_window": 8, "max_position_embeddings": 8192},
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """SmolLM2's, with the template and the markers of Qwen's."""
    folder = smol_folder(tmp_path_factory.mktemp("qwen"), chat_template=template("Qwen3.5-4B"))
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    names = itertools.product(("<", "</"), ("think>", "tool_call>", "tool_response>"))
    backend.add_tokens(list(map("".join, names)))
    backend.save(str(folder / "tokenizer.json"))
    return models.load_tokenizer(folder)


def turns(tokenizer, rng, calls, keeps_thinking):
    """The prompt and answer of each turn of a chat, with so many calls after each question."""

    def words(most):
        return " ".join(map(str, rng.integers(10, size=rng.integers(1, most // 2))))

    messages = [{"role": "system", "content": "The ferry leaves at seven. " * 20}]
    for count in calls:
        messages.append({"role": "user", "content": words(200)})
        for left in reversed(range(count + 1)):
            prompt = tokenizer.chat(messages, tools=[TOOL], enable_thinking=True)
            answer = {"role": "assistant", "content": words(8), "reasoning_content": words(8)}
            messages.append(answer | {"tool_calls": [CALL]} if left else answer)
            whole = tokenizer.chat(messages, tools=[TOOL], add_generation_prompt=False)
            yield prompt, whole[len(prompt) : -1]
            if not keeps_thinking:
                del messages[-1]["reasoning_content"]
            if left:
                messages.append({"role": "tool", "content": words(200)})


def computed_again(decoder, turns):
    """For each turn, how many tokens the decoder had seen, and did not take from its cache."""
    seen, counts = [[]], []
    for prompt, answer in turns:
        with decoder.sequence() as sequence:

            def recite(generated, answer=answer):
                return np.arange(VOCABULARY) == answer[len(generated)]

            assert list(sequence.generate(prompt, None, constraint=recite)) == answer
            counts.append(max(common_length(prompt, old) for old in seen) - sequence.cached_tokens)
            seen.append(sequence.tokens)
    return counts


def decoder_of(tokenizer, kind, **options):
    network = random_network(CONFIGS[kind], device=metalrt.device("cpu"), format="F32")
    return models.Model(network, tokenizer).decoder(context=8192, **options)


@pytest.mark.parametrize(
    ("kind", "keeps_thinking", "draft"),
    [("hybrid", False, None), ("hybrid", True, "lookup"), ("windowed", False, "lookup")],
)
def test_a_long_tool_loop_and_then_a_new_chat(tokenizer, rng, kind, keeps_thinking, draft):
    chats = (turns(tokenizer, rng, calls, keeps_thinking) for calls in ((0, 0, 8, 1, 0), (0,)))
    decoder = decoder_of(tokenizer, kind, draft=draft)
    assert max(computed_again(decoder, itertools.chain(*chats))) <= 96


def test_chats_that_take_turns(tokenizer, rng):
    chats = [turns(tokenizer, rng, (0, 3, 0), keeps_thinking=False) for _ in range(3)]
    decoder = decoder_of(tokenizer, "hybrid", sequences=3)
    assert max(computed_again(decoder, itertools.chain(*zip(*chats, strict=True)))) <= 96


@pytest.mark.parametrize("kind", ["hybrid", "windowed"])
def test_a_turn_resumes_near_its_last_message_with_the_bits_of_a_miss(tokenizer, rng, kind):
    network = random_network(CONFIGS[kind], device=metalrt.device("cpu"), format="Q8_0")
    model, last = models.Model(network, tokenizer), 0
    decoder, messages = model.decoder(context=2048), []
    for _ in range(6):
        text = " ".join(map(str, rng.integers(10, size=rng.integers(45, 70))))
        ids = tokenizer.chat(messages := [*messages, {"role": "user", "content": text}])
        with decoder.sequence() as sequence:
            missed = model.decoder(context=2048).sequence().feed(ids)
            np.testing.assert_array_equal(sequence.feed(ids), missed)
            assert last - sequence.cached_tokens < 32
        messages.append({"role": "assistant", "content": "Yes."})
        last = len(ids)
