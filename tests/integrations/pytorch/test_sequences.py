"""Under any padding or packing, a patched model gives each sequence its logits when alone."""

import pytest

from tests.integrations.pytorch import models
from tests.integrations.pytorch.models import QWEN, assert_close, dispatches, new_cache

pytestmark = pytest.mark.usefixtures("inference")

_MASK = [
    [1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1],
    [1, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1],
    [0, 0, 1, 0, 1, 1, 0, 0, 1, 1, 0, 1, 0, 1, 0, 0, 0, 1],
    [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, 1],
]


def assert_as_if_alone(stock, logits, tokens, mask):
    for row, live in enumerate(mask.bool()):
        assert_close(logits[row, live], stock(tokens[row, live][None]).logits[0])


@pytest.mark.parametrize("kind", [QWEN, "qwen3_next"])
@pytest.mark.parametrize("cache_kind", ["dynamic", "static", "none"])
def test_padding_anywhere(torch, place, pair, prompt, kind, cache_kind):
    from transformers import StaticCache

    (stock, patched), tokens = pair(kind), prompt(4, 18)
    mask = torch.tensor(_MASK, device=place)
    if cache_kind == "none":
        logits = patched(tokens, mask, use_cache=False).logits
    else:
        static = cache_kind == "static"  # whose mask may have its full length from the start
        cache = StaticCache(stock.config, 18) if static else new_cache(stock)
        parts = [
            patched(tokens[:, start:stop], mask if static else mask[:, :stop], None, cache).logits
            for start, stop in ((0, 12), (12, 16), (16, 17), (17, 18))
        ]
        logits = torch.cat(parts, 1)
    assert_as_if_alone(stock, logits, tokens, mask)


def test_a_layer_by_itself_takes_padding_and_packing(torch, place, pair):
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    x, live = torch.randn(1, 18, 64, device=place), torch.tensor(_MASK[2], device=place).bool()
    assert_close(patched(x, None, live[None])[:, live], stock(x[:, live]))
    packed = patched(x, cu_seq_lens_q=torch.tensor([0, 7, 18], device=place))
    assert_close(packed, torch.cat([stock(part) for part in x.split([7, 11], 1)], 1))


def test_a_recording_cache_rolls_back_to_before_padding(torch, place, pair, prompt):
    (stock, patched), tokens = pair(), prompt(2, 13)
    mask = torch.ones_like(tokens)
    mask[0, :2] = mask[0, 5:8] = mask[1, 3:5] = 0
    cache = new_cache(stock)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        cache.activate_past_recording()  # older releases cannot roll a state back
        drop = 0
    else:
        cache.activate_past_recording(recurrent_states_to_keep=(drop := 1))
    parts = []
    for start, stop in ((0, 5), (5, 8), (8, 13)):
        chunk = torch.cat([tokens[:, start:stop], prompt(2, drop)], 1)
        padded = torch.nn.functional.pad(mask[:, :stop], (0, drop), value=1)
        parts.append(patched(chunk, padded, None, cache).logits[:, : stop - start])
        cache.crop(-drop)
    assert_as_if_alone(stock, torch.cat(parts, 1), tokens, mask)
    if drop:
        with pytest.raises(ValueError, match="recording cache takes no padding in the last 1"):
            patched(prompt(2, 2), torch.cat([mask, mask[:, 4:6]], 1), None, cache)


def _markings(torch, place):
    """Ways to say that 13 tokens are sequences of 7, 1 and 5."""
    positions = torch.tensor([[*range(7), 0, *range(5)]], device=place)
    indices = torch.tensor([[0] * 7 + [1] + [2] * 5], dtype=torch.int32, device=place)
    bounds = torch.tensor([0, 7, 8, 13], dtype=torch.int32, device=place)
    blocks = (indices[0] == indices.T).tril()[None, None]
    return {
        "positions": {"position_ids": positions},
        "positions, no cache": {"position_ids": positions + 3, "use_cache": False},
        "bounds": {"cu_seq_lens_q": bounds},
        "indices": {"seq_idx": indices},
        "a mask of ones": {"cu_seq_lens_q": bounds.long(), "attention_mask": indices * 0 + 1},
        "a block mask": {"position_ids": positions, "attention_mask": blocks},
        "a collator's": {
            "position_ids": positions,
            "seq_idx": indices,
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds),
            **dict.fromkeys(("max_length_q", "max_length_k"), 7),
        },
    }


@pytest.mark.parametrize("kind", models.KINDS[:3])
def test_packing_however_it_is_marked(torch, place, pair, prompt, kind):
    (stock, patched), tokens = pair(kind), prompt(1, 13)
    alone = torch.cat([stock(part).logits for part in tokens.split([7, 1, 5], 1)], 1)
    for name, marking in _markings(torch, place).items():
        before, result = dispatches(place), patched(tokens, **marking)
        assert (result.logits - alone).norm() <= 1e-4 * alone.norm(), name
        assert result.past_key_values is None
        assert dispatches(place) > before


def test_packed_rows_with_padding(torch, place, pair, prompt):
    (stock, patched), tokens = pair(), prompt(2, 7)
    indices = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1]], device=place)
    mask = torch.tensor([[1, 1, 0, 1, 1, 1, 0], [0, 1, 1, 1, 1, 1, 1]], device=place)
    logits = patched(tokens, mask, seq_idx=indices).logits
    for index in (0, 1):
        assert_as_if_alone(stock, logits, tokens, mask * (indices == index))
    mask[1, 2] = 0
    with pytest.raises(ValueError, match="no padding between its tokens"):
        patched(tokens, mask, seq_idx=indices)


def test_packing_is_refused_with_a_cache_but_one_sequence_is_not(torch, place, pair, prompt):
    (stock, patched), tokens = pair(), prompt(1, 13)
    cache, markings = new_cache(stock), _markings(torch, place)
    for name in ("positions", "bounds", "indices"):
        with pytest.raises(ValueError, match="packed sequences cannot share a cache"):
            patched(tokens, None, markings[name].pop("position_ids", None), cache, **markings[name])
    assert not cache.get_seq_length()
    # Positions that merely jump are one sequence while there is a cache, as in the stock model.
    positions = 2 * torch.arange(13, device=place)[None]
    for marking in ({}, {"cu_seq_lens_q": torch.tensor([0, 13], device=place)}):
        result = patched(tokens, None, positions, **marking)
        assert_close(result.logits, stock(tokens, None, positions).logits)
        assert result.past_key_values.get_seq_length() == 13
