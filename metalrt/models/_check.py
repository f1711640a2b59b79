"""Holds each way in which the decoder runs an architecture to that architecture's own prefill."""

from collections.abc import Iterator

import numpy as np

from metalrt._cases import relative_error
from metalrt.models._context import PAGE
from metalrt.models._decoding.sequence import Sequence
from metalrt.models._model import Model

_PROMPT = 2 * PAGE + 22  # tokens
_CONTEXT = 4 * PAGE
_MATCH = 12  # tokens that a prompt repeats, so that lookup drafts a whole round


def check(model: Model, tolerance: float = 1e-3) -> None:
    """Checks that steps, forks, batches, the prefix cache and drafts give the logits of a prefill.

    It finds a layer that keeps state outside its caches, or lets sequences meet. Whether the
    prefill itself is right is for the model's reference to say.

    Args:
        tolerance: Of the logits' relative error. The default suits float32 weights; others round
            their activations, and need about 0.1.

    Raises:
        AssertionError: It names the first way that differs.
    """
    ordinary = [model.vocabulary // 2]  # after a control token, rounding can change everything
    for way, sequence in _ways(model):
        logits = sequence.feed(ordinary)
        # More tokens follow, since a prompt's last ones may run apart from the rest.
        judge = model.decoder(context=_CONTEXT).sequence()
        expected = judge.feed(sequence.tokens + ordinary * _MATCH, all_logits=True)[-_MATCH - 1]
        error = relative_error(logits - logits.mean(), expected - expected.mean())
        if not error <= tolerance:
            raise AssertionError(f"after {way}, the logits are {error:.2g} from a prefill's")


def _ways(model: Model) -> Iterator[tuple[str, Sequence]]:
    rng = np.random.default_rng(0)

    def draw(count: int) -> list[int]:
        return [int(token) for token in rng.integers(model.vocabulary, size=count)]

    decoder, prompt = model.decoder(3, _CONTEXT), draw(_PROMPT)
    first = decoder.sequence()
    first.feed(prompt)
    for token in draw(3):
        first.feed([token])
    yield "single steps", first

    fork = first.fork()
    fork.feed(draw(5))
    yield "a fork", fork
    yield "the tokens of its fork", first

    for sequence, count in ((first, 2), (fork, 19)):
        sequence.start(draw(count), max_tokens=4, stop=())
    while not (first.done and fork.done):
        decoder.step()
    yield "a batch", first
    yield "a batch", fork

    again = decoder.sequence()
    again.feed(prompt + draw(2))
    yield "a hit in the prefix cache", again

    # The answer is made to follow the drafts for a while, and then to part from them and end.
    answer = prompt[_MATCH : _MATCH + 4] + draw(1)

    def follow(generated: list[int]) -> np.ndarray:
        return np.asarray(np.arange(model.vocabulary) == answer[len(generated) % len(answer)])

    drafted = model.decoder(1, _CONTEXT, "lookup").sequence()
    list(drafted.generate(prompt + prompt[:_MATCH], _MATCH, stop=answer[-1:], constraint=follow))
    yield "drafts that were partly rejected", drafted
