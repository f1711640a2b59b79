"""A whole transformers model of Qwen3.5-0.8B's shape, patched against stock, per token."""

import copy
import functools

import pytest

from benchmarks.harness import Case, Row, Timed, compare, to_numpy
from metalrt._cases import relative_error
from metalrt._cli.shapes import QWEN3_5_0_8B

_SHAPE = dict(QWEN3_5_0_8B)
_PROMPT = {"cpu": 128, "cuda": 2048, "mps": 2048}
_CONTEXT = 4  # tokens before the first decode step
_STEPS = 4  # decode steps in one timed call
# Of the logits against a float32 run. The stock model may use TF32.
_LIMITS = {"float32": 2e-3, "bfloat16": 0.15}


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
        config = AutoConfig.for_model(**copy.deepcopy(_SHAPE))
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
        """A function that runs the prompt, or a few decode steps, and returns the logits."""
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
        history = [(x, x.keys, x.values) for x in cache.layers if hasattr(x, "keys")]

        def decode():
            for _ in range(_STEPS):
                logits = run(token, cache)
                # Attention keeps one length, or whoever met a new one first would pay to plan it.
                for layer, keys, values in history:
                    layer.keys, layer.values = keys, values
            return logits

        return decode

    @functools.cached_property
    def _expected(self):
        """The logits of the same weights in float32, and the stock model's own error."""
        stock = _models(self.dtype, self.place)[0]
        logits = to_numpy(self._call(stock)())
        if self.dtype == "float32":
            return logits, _LIMITS[self.dtype]
        exact = to_numpy(self._call(copy.deepcopy(stock).float())())
        return exact, relative_error(logits, exact)

    def _timed(self, model):
        call = self._call(model)

        def verify():
            exact, stock_error = self._expected
            error = relative_error(to_numpy(call()), exact)
            assert error <= min(_LIMITS[self.dtype], 1.5 * stock_error), (error, stock_error)

        tokens = _STEPS if self.decode else self.tokens.size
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
