"""A whole transformers model of Qwen3.5-0.8B's shape, patched against stock, per token."""

import copy
import functools

import pytest

from benchmarks.harness import Case, Row, Timed, assert_close, compare, to_numpy

_SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}
_PROMPT = {"cpu": 128, "cuda": 2048, "mps": 2048}
_CONTEXT = 4  # tokens before the first decode step
_LIMITS = {"float32": 2e-3, "bfloat16": 5e-2}  # the stock model may use TF32


@pytest.fixture(autouse=True)
def _smaller_when_untimed(benchmark, monkeypatch):
    if benchmark.disabled:
        monkeypatch.setitem(_SHAPE, "num_hidden_layers", 4)
        monkeypatch.setitem(_SHAPE, "vocab_size", 4096)
        monkeypatch.setitem(_PROMPT, "cpu", 20)


@functools.lru_cache(maxsize=1)
def _models(dtype, place):
    """The stock model and a patched one, which share their random weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from metalrt.integrations.transformers import patch

    torch.manual_seed(0)
    with torch.device(place):
        config = AutoConfig.for_model("qwen3_5_text", **_SHAPE)
        stock = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    shared = {id(parameter): parameter for parameter in stock.parameters()}
    return stock, patch(copy.deepcopy(stock, shared))


class Model(Case):
    def __init__(self, dev, dtype, decode):
        super().__init__(dev)
        self.place = {"metal": "mps"}.get(dev.kind, dev.kind)
        self.dtype, self.decode = dtype, decode
        self.tokens = self.rng.integers(0, 4096, (1, _CONTEXT if decode else _PROMPT[self.place]))

    def _call(self, model):
        """A function that runs the prompt, or one more decode step, and returns the logits."""
        import torch
        from transformers import DynamicCache

        @torch.no_grad()
        def run(tokens, cache):
            return model(tokens, None, None, cache, logits_to_keep=1).logits

        prompt = self.torch_tensor(self.tokens)
        if not self.decode:
            return lambda: run(prompt, DynamicCache(config=model.config))
        cache, token = DynamicCache(config=model.config), prompt[:, :1]
        run(prompt, cache)
        return lambda: run(token, cache)

    @functools.cached_property
    def _expected(self):
        return to_numpy(self._call(_models(self.dtype, self.place)[0])())

    def _timed(self, model):
        call = self._call(model)

        def verify():
            assert_close(call(), self._expected, _LIMITS[self.dtype])

        tokens = 1 if self.decode else self.tokens.size
        return Timed(call, verify, "torch", tokens, capturable=False)

    def metalrt(self):
        return self._timed(_models(self.dtype, self.place)[1])

    def stock(self):
        return self._timed(_models(self.dtype, self.place)[0])


def _row(dtype, decode):
    name = f"Qwen3.5-0.8B {'decode' if decode else 'prefill'}, {dtype}, per token"
    peers = {kind: {"stock": 1} for kind in ("cpu", "cuda", "metal")}
    return Row(name, {"dtype": dtype, "decode": decode}, **peers, whole_call=True)


test_model = compare(Model, *(_row(dtype, decode) for dtype in _LIMITS for decode in (False, True)))
