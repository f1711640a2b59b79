"""The twins of the expert ops, against the layers of transformers."""

import pytest

from metalrt import reference
from tests.support.arrays import assert_close, normal


@pytest.fixture
def torch():
    import torch

    with torch.no_grad():
        yield torch


def randomised(module, rng):
    """Fills a module's parameters, and gives them by name."""
    arrays = {name: normal(rng, tuple(value.shape)) for name, value in module.named_parameters()}
    for name, value in module.named_parameters():
        value.copy_(value.new_tensor(arrays[name]))
    return arrays


def test_gpt_oss(torch, rng):
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssMLP

    layer = GptOssMLP(GptOssConfig(hidden_size=24, intermediate_size=16, num_local_experts=9))
    w, x = randomised(layer, rng), normal(rng, (1, 7, 24))
    both, bias = w["experts.gate_up_proj"].swapaxes(1, 2), w["experts.gate_up_proj_bias"]
    matrices = both[:, ::2], both[:, 1::2], w["experts.down_proj"].swapaxes(1, 2)
    biases = bias[:, ::2], bias[:, 1::2], w["experts.down_proj_bias"]
    options = {"router_bias": w["router.bias"], "activation": "clamped_silu", "biases": biases}
    y = reference.moe(x, w["router.weight"], *matrices, k=4, **options)
    assert_close(y, layer(torch.from_numpy(x))[0].numpy(), 1e-5)


def test_gemma4(torch, rng):
    from transformers.models.gemma4 import modeling_gemma4 as gemma

    sizes = {"num_experts": 9, "top_k_experts": 3, "moe_intermediate_size": 16}
    config = gemma.Gemma4TextConfig(hidden_size=24, **sizes)
    router, experts = gemma.Gemma4TextRouter(config), gemma.Gemma4TextExperts(config)
    w, x = randomised(router, rng) | randomised(experts, rng), normal(rng, (7, 24))
    norm, scales = w["scale"] * 24**-0.5, w["per_expert_scale"]
    routing = reference.route(x, w["proj.weight"], k=3, norm=norm, scales=scales)
    matrices = w["gate_up_proj"][:, :16], w["gate_up_proj"][:, 16:], w["down_proj"]
    y = reference.experts(x, routing, *matrices, activation="gelu_tanh")
    _, weights, chosen = router(torch.from_numpy(x))
    assert_close(y, experts(torch.from_numpy(x), chosen, weights).numpy(), 1e-5)
