"""`Model.generate`: its answers, and the decoder that it keeps."""

import concurrent.futures
import gc
import json
import math
import pickle
import shutil
import weakref
from dataclasses import replace

import pytest

from metalrt import models
from metalrt._cli import shapes
from metalrt.models._decoding import runner
from metalrt.models._load import random_network
from tests.models import checkpoints
from tests.models.checkpoints.reciter import write_reciter
from tests.models.text.support import smol_folder, template
from tests.models.text.test_folder import TOOL

FRANCE = "What is the capital of France?"
SYSTEM = {"role": "system", "content": "The ferry leaves the north pier at seven. " * 30}


@pytest.fixture(scope="module")
def smol():
    return models.load(checkpoints.SMOLLM2, quantize="Q8_0")


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = smol_folder(tmp_path_factory.mktemp("qwen"), chat_template=template("Qwen3.5-4B"))
    config = {**shapes.TINY, "vocab_size": 49152, "max_position_embeddings": 1 << 18}
    return random_network(config, format="F32"), models.load_tokenizer(folder)


@pytest.fixture
def hybrid(parts):
    return models.Model(*parts)


@pytest.fixture
def allocations(monkeypatch):
    """The shapes of each decoder that is made or enlarged."""
    calls, caches = [], runner.Caches
    monkeypatch.setattr(runner, "Caches", lambda *args: calls.append(args[1]) or caches(*args))
    return calls


def test_an_answer_says_how_it_went(smol):
    answer = smol.generate(FRANCE)
    assert (answer.finish_reason, answer.prompt_tokens, answer.generated_tokens) == (None, 37, 0)
    text = "".join(answer)
    assert "Paris" in text and answer.finish_reason == "stop" and answer.progress == 1
    assert answer.generated_tokens == len(smol.tokenizer.encode(text)) + 1
    assert answer.message == {"role": "assistant", "content": text}
    assert list(answer) == []
    for limit in ({"max_tokens": 3}, {"context": 40}, {"max_tokens": 9, "context": 40}):
        answer = smol.generate(FRANCE, **limit)
        assert "".join(answer) == "The capital of"
        assert (answer.finish_reason, answer.generated_tokens) == ("length", 3)
    assert list(smol.generate(FRANCE, max_tokens=0)) == []


def test_stop_strings(smol):
    answer = smol.generate(FRANCE, stop=["tal of Fr", "Paris"])
    assert "".join(answer) == "The capi"
    assert (answer.finish_reason, answer.generated_tokens) == ("stop", 4)
    answer = smol.generate(FRANCE, max_tokens=3, stop="tal of Fr")
    assert "".join(answer) == "The capital of" and answer.finish_reason == "length"


def test_a_constraint(smol):
    answer = smol.generate(FRANCE, constraint=models.Constraint.regex("(Rome|Paris)!"))
    assert "".join(answer) in ("Rome!", "Paris!") and answer.finish_reason == "stop"


def test_a_constraint_binds_after_the_thinking(tmp_path):
    source, cue = template("Qwen3.5-4B"), "assistant\n<think>\n"
    write_reciter(tmp_path / "m", source, cue, "Hm\n</think>\n\nSure", ["<|im_end|>"])
    answer = models.load(tmp_path / "m").generate(
        "?", 30, constraint=models.Constraint.regex("[0-9]")
    )
    assert "".join(answer).startswith("Hm\n</think>")
    assert answer.message["reasoning_content"] == "Hm"
    assert answer.message["content"].strip() in list("0123456789")


def test_tool_calls_are_in_the_message(tmp_path):
    call = json.dumps({"name": "weather", "arguments": {"city": "Bern"}})
    text, source = f"<tool_call>\n{call}\n</tool_call>", template("Qwen-Qwen2.5-7B-Instruct")
    write_reciter(tmp_path / "m", source, "assistant\n", text, ["<|im_end|>"])
    answer = models.load(tmp_path / "m").generate("?", tools=[TOOL])
    assert "".join(answer) == text
    assert [made["function"] for made in answer.message["tool_calls"]] == [json.loads(call)]


def test_a_failure_is_the_finish_reason_and_spares_the_next_call(hybrid):
    answer = hybrid.generate("Hi", enable_thinking=False, constraint=lambda tokens: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(answer)
    assert answer.finish_reason == "error"
    assert list(hybrid.generate("Hi", 2))


@pytest.mark.parametrize("variables", [{}, {"enable_thinking": False}])
def test_a_chat_computes_only_what_is_new(hybrid, parts, allocations, variables):
    messages, shared = [SYSTEM], 0
    for text in ("Hello", "And <|im_end|> then? " * 20, "Why?"):
        messages.append({"role": "user", "content": text})
        answer = hybrid.generate(messages, 6, **variables)
        assert list(answer) == list(models.Model(*parts).generate(messages, 6, **variables))
        assert shared - 96 <= answer.cached_tokens < answer.prompt_tokens
        shared = len(hybrid.tokenizer.chat(messages, add_generation_prompt=False))
        messages.append(answer.message)
    assert len(allocations) == 1 + 3  # the others are the judges'
    list(answer := hybrid.generate([SYSTEM, {"role": "user", "content": "Anew"}], 1, **variables))
    assert answer.cached_tokens >= len(hybrid.tokenizer.encode(SYSTEM["content"])) - 96


def test_a_recurrent_model_goes_on_from_an_answer_that_a_stop_string_cut(hybrid, parts):
    messages = [SYSTEM, {"role": "user", "content": "Hello"}]
    whole = "".join(hybrid.generate(messages, 80, enable_thinking=False))
    stop = whole[-30:-15]
    cut = "".join(hybrid.generate(messages, 80, enable_thinking=False, stop=[stop]))
    assert cut == whole.partition(stop)[0]
    messages.append({"role": "assistant", "content": cut})
    ours, fresh = (
        model.generate(messages, 8, continue_final_message=True)
        for model in (hybrid, models.Model(*parts))
    )
    assert list(ours) == list(fresh) and ours.cached_tokens > 0


def test_the_kept_decoder_grows_seldom_and_starts_small(hybrid, allocations):
    for words in range(1, 50_000, 3000):
        hybrid.generate(" a" * words, draft="lookup")  # dropped unread, which frees its slot
    assert {shapes.slots for shapes in allocations} == {1}
    assert len(allocations) <= 5 and allocations[0].length < 8300
    held, before = hybrid.generate("Hi", 4, draft="lookup"), hybrid._kept._decoder.memory
    assert list(hybrid.generate("Hi", 4, draft="lookup")) == list(held)
    assert allocations[-1].slots == 2 and hybrid._kept._decoder.memory < 1.1 * before


def test_open_answers_and_threads(hybrid):
    prompts = [f"Question {i}" * (1 + 9 * i) for i in range(6)]

    def text(prompt):
        return "".join(hybrid.generate(prompt, 40))

    alone = list(map(text, prompts))
    answers = [hybrid.generate(prompt, 40) for prompt in prompts]
    begun = [next(answer) for answer in answers]
    assert [x + "".join(answer) for x, answer in zip(begun, answers, strict=True)] == alone
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(text, prompts * 2)) == alone * 2


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_an_answer_that_is_collected_during_a_capture_says_nothing(dev):
    model = models.load(checkpoints.tiny("llama", tokenizer=True), device=dev)
    cycle = [model.generate("Hello", 20)]
    next(cycle[0])
    cycle.append(cycle)
    with dev.capture() as graph:
        del cycle
        gc.collect()
    assert "0 dispatches" in repr(graph)


def test_dropping_a_model_frees_its_decoder_at_once(parts):
    model = models.Model(*parts)
    list(answer := model.generate("Hi", 2))
    decoder = weakref.ref(model._kept._decoder)
    gc.disable()
    try:
        del model
        assert decoder() is None and answer.message
    finally:
        gc.enable()


def test_mistakes_are_refused_by_the_call_and_take_no_slot(hybrid, allocations):
    for error, words, keywords in [
        (TypeError, "unexpected keyword 'max_new_tokens'", {"max_new_tokens": 2}),
        (TypeError, r"sampling=models.Sampling\(top_p", {"top_p": 0.5}),
        (TypeError, "sampling must be", {"sampling": {"top_p": 0.5}}),
        (TypeError, "stop must be a list of strings", {"stop": [2]}),
        (ValueError, "max_tokens must be", {"max_tokens": -1}),
        (ValueError, "no room in a context of 4", {"context": 4}),
    ]:
        with pytest.raises(error, match=words) as _:
            hybrid.generate("Hi", **keywords)
        assert list(hybrid.generate("Hi", 1))
    assert len(allocations) == 1


@pytest.mark.parametrize("container", ["folder", "gguf"])
def test_a_loaded_model_needs_no_files(tmp_path, monkeypatch, container):
    monkeypatch.chdir(tmp_path)
    if container == "folder":
        source = shutil.copytree(checkpoints.tiny("llama", tokenizer=True), "model/folder")
    else:
        (tmp_path / "model").mkdir()
        source = shutil.copy(checkpoints.smollm2("Q4_0"), "model")
    model, expected = models.load(source), models.load_tokenizer(source).encode(FRANCE)
    shutil.rmtree("model")
    monkeypatch.chdir("/")
    assert model.tokenizer.encode(FRANCE) == expected
    assert list(model.generate(FRANCE, 4, models.Sampling()))


def test_a_gguf_file_samples_as_in_llama_cpp():
    usual = models.Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05)
    assert models.load(checkpoints.smollm2("Q4_0")).sampling == usual


def test_a_filter_asks_for_sampling():
    assert models.Sampling(top_p=0.95, seed=1).temperature == 1
    assert replace(models.Sampling(repetition_penalty=1.1), top_k=5).temperature == 1
    assert replace(models.Sampling(temperature=0), top_k=5).temperature == 0
    assert models.Sampling(seed=1, presence_penalty=1) == models.Sampling(
        0, None, None, None, 1, None, 1
    )


def test_a_bias_is_checked_and_frozen():
    bias = {5: 2, 7: -math.inf}
    sampling = models.Sampling(logit_bias=bias)
    twin = pickle.loads(pickle.dumps(sampling))
    bias[5] = 0
    assert sampling.logit_bias == {5: 2, 7: -math.inf} and len({sampling, twin}) == 1
    for wrong in ({-1: 0}, {"5": 0}, {5: math.nan}, {5: math.inf}, [5]):
        with pytest.raises((TypeError, ValueError), match="logit_bias"):
            models.Sampling(logit_bias=wrong)
