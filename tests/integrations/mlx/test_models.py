import importlib

import numpy as np
import pytest

CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "full_attention_interval": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 97,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
NEXT_CONFIG = {
    "num_experts": 0,
    "num_experts_per_tok": 0,
    "decoder_sparse_step": 1,
    "shared_expert_intermediate_size": 8,
    "moe_intermediate_size": 8,
    "mlp_only_layers": [],
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
}


def make_model(mx, family, **changes):
    module = importlib.import_module(f"mlx_lm.models.{family}")
    config = CONFIG | changes
    config = config | NEXT_CONFIG if family == "qwen3_next" else {"text_config": config}
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict({"model_type": family, **config}))
    for layer in model.layers[:2]:
        # Slow decay and uneven gains, so that the state and every weight bear on the tokens.
        mixer = layer.linear_attn
        mixer.A_log = mx.random.uniform(-5, -1, mixer.A_log.shape)
        mixer.dt_bias = mx.random.normal(mixer.dt_bias.shape)
        mixer.norm.weight = mx.random.uniform(1, 20, mixer.norm.weight.shape)
    model.eval()
    return model


@pytest.fixture(params=["qwen3_5", "qwen3_next"])
def model(request, mx):
    return make_model(mx, request.param)


def greedy(mx, model, prompt, cache, count=6):
    """The tokens, and the logits from which each came."""
    tokens, logits = [], []
    for _ in range(count):
        logits.append(model(prompt, cache=cache)[:, -1])
        prompt = mx.argmax(logits[-1], axis=-1, keepdims=True)
        tokens.append(prompt.tolist())
    return tokens, np.array(mx.stack(logits))


def assert_same(ours, stock):
    assert ours[0] == stock[0]
    np.testing.assert_allclose(ours[1], stock[1], atol=2e-4)


def test_a_patched_model_gives_the_stock_tokens(route, mx, mlx_ops, model, rng, monkeypatch):
    from mlx_lm.models import gated_delta

    turns = [mx.array(rng.integers(97, size=(1, length))) for length in (70, 3)]
    cache = model.make_cache()
    stock = [greedy(mx, model, prompt, cache) for prompt in turns]

    assert mlx_ops.patch(model) is model
    cache = model.make_cache()
    with monkeypatch.context() as without_stock_code:
        without_stock_code.delattr(gated_delta, "compute_g")
        assert_same(greedy(mx, model, turns[0], cache), stock[0])
    # The stock layers take over the cache that the patched ones filled.
    assert_same(greedy(mx, mlx_ops.unpatch(model), turns[1], cache), stock[1])


def test_padded_batches_give_the_stock_tokens(route, mx, mlx_ops, model, rng):
    from mlx_lm.models.cache import ArraysCache, BatchKVCache

    prompts = mx.array(rng.integers(97, size=(2, 9)))

    def left_padded():
        padding = [0, 4]
        cache = [ArraysCache(2, padding), ArraysCache(2, padding), BatchKVCache(padding)]
        return greedy(mx, model, prompts, cache)

    def right_padded():
        cache = [ArraysCache(2), ArraysCache(2), BatchKVCache([0, 0])]
        for entry in cache:
            entry.prepare(lengths=[9, 2], right_padding=[0, 7])
        model(prompts, cache=cache)
        for entry in cache:
            entry.finalize()
        return greedy(mx, model, prompts[:, :1], cache)

    stock = left_padded(), right_padded()
    mlx_ops.patch(model)
    assert_same(left_padded(), stock[0])
    assert_same(right_padded(), stock[1])


def test_padding_anywhere_leaves_the_states_alone(route, mx, mlx_ops, model, rng):
    from mlx_lm.models.cache import ArraysCache

    layer, cache = model.layers[0].linear_attn, ArraysCache(2)
    x = mx.array(rng.normal(size=(2, 13, 32)))
    live = np.array(
        [[1, 1, 0, 0, 1, 0, 0, 1, 0, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1, 0, 0, 0, 0, 1, 0, 1]]
    )
    places = [mx.array(np.flatnonzero(row)) for row in live]
    alone = [layer(x[row, kept][None])[0] for row, kept in enumerate(places)]
    mlx_ops.patch(model)
    mask, parts = mx.array(live), (slice(0, 6), slice(6, 11), slice(11, 12), slice(12, 13))
    y = mx.concatenate([layer(x[:, part], mask[:, part], cache) for part in parts], axis=1)
    for row, kept in enumerate(places):
        np.testing.assert_allclose(y[row, kept], alone[row], atol=2e-4)


def test_a_quantised_bfloat16_model_stays_close(mx, mlx_ops, model, rng):
    from mlx import nn

    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=32, bits=8)
    prompt = mx.array(rng.integers(97, size=(1, 5)))
    stock = model(prompt).astype(mx.float32)
    ours = mlx_ops.patch(model)(prompt)
    assert ours.dtype == mx.bfloat16
    assert mx.linalg.norm((ours - stock).flatten()) < 0.05 * mx.linalg.norm(stock.flatten())


def test_patching_changes_one_model_and_can_be_undone(mx, mlx_ops):
    model, other = make_model(mx, "qwen3_5"), make_model(mx, "qwen3_5")
    stock = type(other.layers[0].linear_attn)
    mlx_ops.patch(mlx_ops.patch(model))
    assert type(model.layers[0].linear_attn).__bases__ == (stock,)
    assert type(other.layers[0].linear_attn) is stock
    assert type(mlx_ops.unpatch(model).layers[0].linear_attn) is stock


def test_only_training_mode_has_gradients_and_it_warns(mx, mlx_ops):
    model = mlx_ops.patch(make_model(mx, "qwen3_5"))
    gradient = mx.grad(lambda x: model.layers[0].linear_attn(x).sum())
    with pytest.raises(ValueError, match=r"no gradient|Not implemented"):
        mx.eval(gradient(mx.ones((1, 2, 32))))
    model.train()
    with pytest.warns(UserWarning, match="training mode"):
        assert mx.abs(gradient(mx.ones((1, 2, 32)))).sum() > 0
    with pytest.warns(UserWarning, match="training mode"):
        mlx_ops.patch(model)


def test_other_models_are_refused(mlx_ops):
    from mlx import nn

    with pytest.raises(ValueError, match=r"Qwen3\.5 or Qwen3-Next layers, got .*Linear"):
        mlx_ops.patch(nn.Linear(2, 2))
