"""Runs a checkpoint as a user would."""

import numpy as np
import pytest

import metalrt
from metalrt import models, ops
from tests.models import checkpoints


def logits_of(source, tokens, dev=None, *, turns=(20, 1, 5), **options):
    """[sum(turns), vocabulary], from feeding the tokens in turns."""
    sequence = models.load(source, device=dev, **options).decoder(context=256).sequence()
    ends = np.cumsum(turns)
    parts = [tokens[end - count : end] for count, end in zip(turns, ends, strict=True)]
    return np.concatenate([sequence.feed(part, all_logits=True) for part in parts])


def weights_in(value):
    """The Weights that a network or a layer holds."""
    if isinstance(value, ops.Weight):
        return [value]
    if not isinstance(value, list | tuple):
        ours = type(value).__module__.startswith("metalrt.models")
        value = vars(value).values() if ours else ()
    return [weight for item in value for weight in weights_in(item)]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_matches(source, name, dev=None, **options):
    """The source has the logits that transformers gives for `tiny(name)`."""
    tokens, expected = checkpoints.expected(name)
    found = logits_of(source, tokens, dev, **options)
    np.testing.assert_allclose(found, expected[: len(found)], rtol=0, atol=1e-4)


def assert_refused(source, cause, *, file=None, **options):
    """In one line that names the file and the cause, and with nothing allocated."""
    dev = metalrt.Device("cpu")
    before = dev.counters.live_bytes
    with pytest.raises(ValueError, match=cause) as refusal:
        models.load(source, device=dev, **options)
    assert str(file or source) in str(refusal.value)
    assert "\n" not in str(refusal.value)
    assert dev.counters.live_bytes == before
