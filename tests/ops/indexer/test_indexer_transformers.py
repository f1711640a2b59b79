"""The indexer against transformers' DeepSeek-V4 indexer, on what that module itself projects."""

import functools
import inspect

import numpy as np

from metalrt import ops
from tests.support.arrays import assert_close, get

TOKENS, RATIO, K = 70, 4, 6


@functools.cache
def stock_run():
    """The arguments of the module's scorer, its scores and the module's indices."""
    import torch
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

    torch.manual_seed(0)
    config = stock.DeepseekV4Config(
        hidden_size=48, q_lora_rank=24, index_n_heads=16, index_head_dim=128, index_topk=K
    )
    # Later versions take the layer when built, and a running count of tokens as their mask.
    masked = "layer_idx" in inspect.signature(stock.DeepseekV4Indexer).parameters
    indexer = stock.DeepseekV4Indexer(config, *([0] if masked else []))
    assert indexer.compress_rate == RATIO
    seen = {}

    def note(scorer, inputs, scores):
        q, keys, hidden = inputs
        weights = scorer.weights_proj(hidden) * scorer.weights_scaling * scorer.softmax_scale
        seen.update(args=tuple(x.numpy() for x in (q, keys, weights)), scores=scores.numpy().copy())

    indexer.scorer.register_forward_hook(note)
    with torch.no_grad():
        indexer.position_bias.normal_()
        positions = torch.arange(TOKENS).expand(2, -1)
        rest = [torch.arange(TOKENS + 1).expand(2, -1)] if masked else [None, 0]
        indices = indexer(torch.randn(2, TOKENS, 48), torch.randn(2, TOKENS, 24), positions, *rest)
    return seen["args"], seen["scores"], indices.numpy()


def test_scores(put):
    args, scores, _ = stock_run()
    assert_close(ops.indexer_scores(*put(args)), scores, 1e-5)


def test_prefill_indices(put):
    args, _, indices = stock_run()
    assert (indices == -1).any() and (indices[:, -1] >= 0).all()
    result = ops.indexer_topk(*put(args), k=K, start_pos=0, ratio=RATIO)
    np.testing.assert_array_equal(get(result), indices)


def test_a_decode_step_gives_its_row_of_the_prefill(put):
    (q, keys, weights), _, indices = stock_run()
    args = put((q[:, 42:43], keys, weights[:, 42:43]))
    result = ops.indexer_topk(*args, k=K, start_pos=42, ratio=RATIO)
    np.testing.assert_array_equal(get(result), indices[:, 42:43])
