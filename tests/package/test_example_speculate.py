"""examples/speculate.py, on the real models, which it downloads."""

import importlib
from pathlib import Path

import pytest

PROMPT = "The history of the Roman Empire begins"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("speculate")


def test_greedy_speculation_gives_the_targets_own_text(example, capsys):
    tokenizer = example.AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = example.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    own = model.generate(
        **tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=32, do_sample=False
    )

    example.main([PROMPT, "--tokens", "32"])
    text, _, report = capsys.readouterr().out.rpartition("\n\naccepted drafts per round: ")
    assert text == tokenizer.decode(own[0])
    counts, totals = report.splitlines()
    accepted, _, tried, *_ = totals.split()
    assert 0 < int(accepted) < int(tried)
    assert sum(int(count) + 1 for count in counts.split()) == 32


@pytest.fixture
def tiny_model(example):
    from transformers import GPT2Config, GPT2LMHeadModel

    example.torch.manual_seed(0)
    sizes = {"vocab_size": 12, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)).eval()


def test_a_sampling_drafter_that_equals_the_target_is_never_rejected(example, tiny_model):
    rounds = list(example.speculate(tiny_model, tiny_model, [1, 2], 30, temperature=0.9))
    assert all(len(played.tokens) == played.tried + 1 for played in rounds)
    assert sum(len(played.tokens) for played in rounds) == 30 > len(rounds)


def test_stops_at_the_end_of_the_text(example, tiny_model):
    tiny_model.config.eos_token_id = 5
    rounds = example.speculate(tiny_model, tiny_model, [1, 2], 200, temperature=1.0)
    tokens = [token for played in rounds for token in played.tokens]
    assert tokens.index(5) == len(tokens) - 1
