"""What the decoder's tests share."""

import functools

from metalrt import models
from metalrt.models._decoding import runner
from tests.models import checkpoints
from tests.models.scheduling.support import assert_all_is_free
from tests.support.arrays import assert_close

VOCABULARY = 320
KINDS = ("llama", "qwen3_5", "mistral")  # attention, a hybrid, and a sliding window of 8


@functools.cache
def tiny(dev, name="qwen3_5", quantize=None):
    """By default a hybrid, which has both kinds of cache."""
    return models.load(checkpoints.tiny(name), device=dev, quantize=quantize)


def prompt(rng, length):
    return rng.integers(1, VOCABULARY, length).tolist()


def fresh(model, context=256):
    return model.decoder(context=context).sequence()


def finish(decoder, *sequences):
    """Steps until these are done, and gives the tokens that came for each."""
    new = {sequence: [] for sequence in sequences}
    while not all(sequence.done for sequence in sequences):
        for sequence, tokens in decoder.step().items():
            new[sequence] += tokens
    return list(new.values())


def assert_goes_on_as_new(model, sequence):
    """Its caches hold its tokens, and nothing else."""
    logits = sequence.feed([7])
    assert_close(logits, fresh(model, len(sequence.tokens)).feed(sequence.tokens), 1e-4)


def assert_nothing_leaked(decoder):
    assert_all_is_free(decoder._engine)


def small_chunks(monkeypatch, dev, tokens):
    monkeypatch.setitem(runner._CHUNKS, dev.kind, tokens)
