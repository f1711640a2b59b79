"""The work that tools bring: many prompts at once, a later turn of a chat, and steered decoding."""

import functools
import itertools

import numpy as np

from benchmarks.checkpoints import H100, gguf_file, model_of, product_flops
from benchmarks.harness import Case, Row, Timed, compare
from metalrt import models
from scripts import fetch

_SMALL = "Qwen3.5-0.8B"
_TOKENS = 48  # of each short prompt


class Prompts(Case):
    """Short prompts that arrive together, each to its first token. None has been seen before."""

    matrix = quantised = True

    def __init__(self, dev, name, count):
        super().__init__(dev)
        self.name, self.count, self.model = name, count, model_of(dev, name, "Q4_K")
        self.bytes = self.model._network.token_bytes
        self.flops = product_flops(self.model._network, count * _TOKENS, count)

    def _prompts(self):
        return self.rng.integers(100, 40_000, (self.count, _TOKENS)).tolist()

    def _check(self, ids, token):
        logits = self.model.decoder(context=64).sequence().feed(ids)
        assert logits[token] > logits.max() - 0.5 * logits.std()

    def metalrt(self):
        decoder = self.model.decoder(self.count, 64)

        def call():
            sequences = [decoder.sequence() for _ in range(self.count)]
            for sequence, ids in zip(sequences, self._prompts(), strict=True):
                sequence.start(ids, 1, stop=[])
            while not all(sequence.done for sequence in sequences):
                decoder.step()
            return sequences[-1].tokens

        def verify():
            *ids, token = call()
            self._check(ids, token)

        return Timed(call, verify, capturable=False)

    def llama_cpp(self):
        from benchmarks.llama_peer import Llama

        peer = Llama(gguf_file(self.name, "Q4_K"), self.dev, self.count, 64)

        def call():
            peer.clear()
            return (ids := self._prompts()[0]), peer.feed(ids).argmax()

        return Timed(call, lambda: self._check(*call()), "host")


def _prompts(name):
    peer = {"llama_cpp": None} if name == _SMALL else None
    milliseconds, target = H100[name]["32 prompts"]
    stated = "H100", "llama_cpp", milliseconds / 1e3, target
    label, shape = f"{name} Q4_K, 32 prompts of {_TOKENS}", {"name": name, "count": 32}
    return Row(label, shape, cpu=peer, metal=peer, cuda={}, stated=stated)


test_prompts = compare(Prompts, *(_prompts(name) for name in H100 if "32 prompts" in H100[name]))


@functools.lru_cache(maxsize=1)
def _chat_model(dev):
    """The small shape, with Qwen3.5's template, and the vocabulary that llama.cpp tests it with."""
    files = fetch.llama_cpp() / "models"
    tokenizer = models.load_tokenizer(files / "ggml-vocab-qwen35.gguf")
    tokenizer.chat_template = (files / "templates" / "Qwen3.5-4B.jinja").read_text()
    tokenizer._templates.sources = {"default": tokenizer.chat_template}
    return models.Model(model_of(dev, _SMALL, "Q4_K")._network, tokenizer)


class Turn(Case):
    """From the messages of a long chat, of which 40 tokens are new, to the first token."""

    def __init__(self, dev, cached):
        super().__init__(dev)
        self.model, self.context = _chat_model(dev), cached + 4096
        texts = (self.model.tokenizer.decode([token]) for token in range(1000, 9000))
        self.words = [text for text in texts if text[0] == " " and text[1:].isalpha()]
        roles = ("user", "assistant") * 10
        self.history = [self._message(role, cached // len(roles) - 5) for role in roles]

    def _message(self, role, tokens):
        return {"role": role, "content": "".join(self.rng.choice(self.words, tokens))}

    def metalrt(self):
        def call():
            messages = [*self.history, self._message("user", 31)]
            list(answer := self.model.generate(messages, 1, context=self.context))
            return answer

        def verify():
            call(), call()
            assert (answer := call()).prompt_tokens - answer.cached_tokens <= 136

        return Timed(call, verify, capturable=False)

    def feeding_136(self):
        base = self.model.decoder(2, self.context).sequence()
        base.feed(self.model.tokenizer.chat([*self.history, self._message("user", 1)]))

        def call():
            with base.fork() as fork:
                return fork.feed(self.rng.integers(100, 40_000, 136))

        return Timed(call, lambda: np.isfinite(call()).all(), capturable=False)


_FEEDING = {"feeding_136": None}
test_turn = compare(
    Turn,
    Row(f"{_SMALL} Q4_K, a turn after 4096", {"cached": 4096}, _FEEDING, _FEEDING, _FEEDING),
    Row(f"{_SMALL} Q4_K, a turn after 32,768", {"cached": 32_768}, _FEEDING, _FEEDING, _FEEDING),
)

_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
_STEERING = {
    "Qwen's usual sampling": lambda: {
        "sampling": models.Sampling(0.7, top_k=20, top_p=0.8, presence_penalty=1.5, seed=0)
    },
    "top-5 log-probabilities": lambda: {"logprobs": 5},
    "a JSON schema": lambda: {
        "constraint": models.Constraint.json({"type": "array", "items": _RECORD, "minItems": 99}),
        "stop": [248_319],  # as in any chat; the array does not get far enough for it
    },
}


class Steered(Case):
    """A decoded token for each sequence, against the same with greedy choice and nothing else."""

    def __init__(self, dev, steering, sequences):
        super().__init__(dev)
        self.model, self.options, self.sequences = (
            _chat_model(dev),
            _STEERING[steering](),
            sequences,
        )

    def _steps(self, options):
        decoder = self.model.decoder(self.sequences, 300)
        while True:
            sequences = [decoder.sequence() for _ in range(self.sequences)]
            for index, sequence in enumerate(sequences):
                sequence.start([1000 + index] * 8, 257, **{"stop": []} | options)
            decoder.step()
            for _ in range(256):
                yield decoder.step()
            for sequence in sequences:
                sequence.close()

    def _timed(self, options):
        steps, count = self._steps(options), 1 if self.dev.kind == "cpu" else 32

        def call():
            return list(itertools.islice(steps, count))[-1]

        def verify():
            assert [len(tokens) for tokens in call().values()] == [1] * self.sequences

        return Timed(call, verify, calls=count, capturable=False)

    def metalrt(self):
        return self._timed(self.options)

    def greedy(self):
        return self._timed({})


def _steered(steering, sequences):
    peer = {"greedy": 1 / (1.2 if "schema" in steering else 1.08)}
    name = f"{_SMALL} Q4_K, {steering}, {sequences} at once"
    return Row(name, {"steering": steering, "sequences": sequences}, peer, peer, peer)


test_steered = compare(Steered, *(_steered(name, count) for name in _STEERING for count in (1, 8)))
