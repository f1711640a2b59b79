"""examples/granite.py, and with it the interface for an architecture of one's own."""

import runpy

import pytest

from bridge.build import ROOT
from metalrt import models, ops
from metalrt.models import layers
from tests.models.checkpoints import converted, tiny
from tests.models.checkpoints.editing import edit_folder
from tests.models.loading.support import assert_matches, assert_refused
from tests.support.extras import run_example

EXAMPLE = runpy.run_path(ROOT / "examples" / "granite.py")
GRANITE = EXAMPLE["GRANITE"]


def test_it_matches_transformers(dev):
    assert_matches(tiny("granite"), "granite", dev, architecture=GRANITE)


def test_its_gguf():
    assert_matches(converted("granite", "f32.gguf"), "granite", architecture=GRANITE)


def test_it_answers_as_a_script():
    folder = tiny("granite", tokenizer=True)
    model = models.load(folder, architecture=GRANITE)
    expected = "".join(model.generate("Why?", max_tokens=200))
    assert run_example("granite.py", "Why?", f"--model={folder}").split() == expected.split() != []


def test_the_checkpoint_must_be_of_the_architecture():
    assert_refused(tiny("granite"), "known architecture .* got 'granite'")
    assert_refused(tiny("llama"), r"\(granite\), got 'llama'", architecture=GRANITE)
    without_gguf = layers.Architecture(("granite",), GRANITE.build)
    assert_refused(converted("granite", "f32.gguf"), "no GGUFNames", architecture=without_gguf)
    with pytest.raises(TypeError, match=r"architecture must be a layers\.Architecture"):
        models.load(tiny("granite"), architecture="granite")


@pytest.mark.parametrize("key", ["sliding_window", "clip_qkv"])
def test_a_setting_that_the_builder_overlooked_is_refused(tmp_path, key):
    folder = edit_folder(tiny("granite"), tmp_path / "own", **{key: 8})
    assert_refused(folder, f"{key} must be read by the builder", architecture=GRANITE)
    assert_matches(edit_folder(tiny("llama"), tmp_path / "built-in", **{key: 8}), "llama")


class Smoothing:
    """A recurrent sublayer as a user might write it. `spoil` changes its keywords for the op."""

    def __init__(self, weights, spoil):
        self.taps, self.spoil = weights.upload([[0.5, 0.5, 0.5]] * 64), spoil
        self.caches = [layers.State((64, 2))]

    def __call__(self, x, ctx, residual=None):
        def op(x, state, **keywords):
            return ops.causal_conv1d(x, self.taps, **self.spoil({"state": state, **keywords}))

        return ctx.recur(op, [x], self.caches)


def _smoothed(spoil):
    def build(config, weights):
        network = GRANITE.build(config, weights)
        network.blocks = [*network.blocks, layers.Block(Smoothing(weights, spoil))]
        return network

    return models.load(tiny("granite"), architecture=layers.Architecture(("granite",), build))


def test_the_check_passes_a_right_layer():
    layers.check(_smoothed(lambda keywords: keywords))


def _no_commit(keywords):
    """Under drafts, the call without outputs is the one that advances the state."""
    state = keywords["state"]
    return (
        keywords
        if keywords["outputs"]
        else keywords | {"state_out": state.device.empty(state.shape)}
    )


@pytest.mark.parametrize(
    ("spoil", "way"),
    [
        (lambda x: x | {"state": None, "batch": None}, "single steps"),
        (_no_commit, "drafts that were partly rejected"),
    ],
)
def test_the_check_names_what_a_wrong_layer_breaks(spoil, way):
    with pytest.raises(AssertionError, match=f"after {way}, the logits are"):
        layers.check(_smoothed(spoil))
