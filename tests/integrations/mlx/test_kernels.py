"""Which kernels MLX's Metal route runs, and what memory they take."""

import math

import numpy as np
import pytest

from metalrt import Batch
from metalrt._cases import arrays_in, map_arrays
from metalrt.ops import Draft
from metalrt.ops._gdn.inputs import layer_inputs
from tests.integrations.mlx.test_models import make_model
from tests.integrations.mlx.test_ops import HEADS, shifted, to_mlx, worst_error

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("family", "key_heads", "value_heads"),
    [("qwen3_5", 16, 16), ("qwen3_5", 16, 48), ("qwen3_5", 4, 12), ("qwen3_next", 16, 32)],
    ids=["Qwen3.5-0.8B", "Qwen3.5-27B", "a quarter of Qwen3.5-27B", "Qwen3-Next"],
)
def test_real_models_get_the_aligned_kernels(recorded, mx, mlx_ops, family, key_heads, value_heads):
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    model = make_model(mx, family, **heads, linear_key_head_dim=128, linear_value_head_dim=128)
    model.set_dtype(mx.bfloat16)
    layer, cache = mlx_ops.patch(model).layers[0].linear_attn, model.make_cache()[0]

    def kernels(tokens):
        recorded.clear()
        layer(mx.zeros((1, tokens, 32), mx.bfloat16), None, cache)
        chosen = [wiring.variants[0].kernel for wiring, _ in recorded]
        assert not any("ANY_FLOAT" in kernel.template for kernel in chosen)
        return [kernel.name for kernel in chosen]

    assert kernels(1) == ["delta_decode", "finish_decode"]
    assert kernels(8) == ["delta_steps", "gdn_finish"]
    assert kernels(2048)[-1] == "gdn_finish"


@pytest.mark.parametrize(("tokens", "method"), [(1, "auto"), (40, "chunked")])
def test_the_addresses_choose_the_kernel(simulated, mlx_ops, rng, monkeypatch, tokens, method):
    """The other kernel has an empty grid and no parameters, so it could not give the result."""
    from metalrt.integrations._mlx import kernels, metal

    launch_data, args = kernels.launch_data, layer_inputs(rng, (1, tokens), HEADS, "bfloat16")

    def aligned_alone(records):
        aligned, (_, offsets, params) = records
        return launch_data([aligned, ((1, 1, 0), offsets, bytes(len(params)))])

    def error(arrays):
        return worst_error("gdn_layer", mlx_ops.gdn_layer(*arrays, method=method), args, {})

    with monkeypatch.context() as patches:
        patches.setattr(kernels, "launch_data", aligned_alone)
        patches.setattr(metal, "_lower", metal._lower.__wrapped__)
        assert error(to_mlx(args)) <= 1e-2

    # One misaligned array at a time, so that aligned kernels also meet general ones.
    for odd in arrays_in(args):
        arrays = map_arrays(lambda x, odd=odd: shifted(to_mlx(x)) if x is odd else to_mlx(x), args)
        assert error(arrays) <= 1e-2


def test_a_result_written_in_tiles_is_allocated_once(recorded, mx, mlx_ops):
    q, keys = mx.zeros((1, 32768, 64, 128), mx.bfloat16), mx.zeros((1, 32768, 128), mx.bfloat16)
    result = mlx_ops.indexer_topk(q, keys, mx.zeros((1, 32768, 64)), k=2048)
    outputs = [
        math.prod(shape)
        for _, options in recorded
        for shape, dtype in zip(options["output_shapes"], options["output_dtypes"], strict=True)
        if dtype == mx.int32
    ]
    assert len(outputs) > 32 and sum(outputs) == result.size
    assert all(options["init_value"] is None for _, options in recorded)


def test_tiles_are_joined_in_order(simulated, mx, mlx_ops, rng, monkeypatch):
    monkeypatch.setattr("metalrt.ops._indexer.plan._SCORE_BYTES", 3 * 4 * 32)
    shapes = ((2, 7, 3, 300), (2, 20, 300), (2, 7, 3))
    args = tuple(np.abs(rng.normal(size=shape)).astype(np.float32) for shape in shapes)
    result = mlx_ops.indexer_topk(*to_mlx(args), k=5)
    assert len(simulated) == 12
    assert worst_error("indexer_topk", result, args, {"k": 5}) == 0


@pytest.mark.parametrize(("lengths", "method"), [(None, "auto"), ([130, 70], "chunked")])
def test_passes_over_a_batch_are_joined_by_rows(
    simulated, mlx_ops, rng, monkeypatch, lengths, method
):
    from metalrt.integrations._mlx import graph

    def union(first, second, union=graph._union):
        assert first.shape == args[-1].shape, "y was merged from whole arrays"
        return union(first, second)

    monkeypatch.setattr("metalrt.ops._gdn.passes._PASS_BYTES", 1)
    monkeypatch.setattr(graph, "_union", union)
    args = layer_inputs(rng, (2, 130), HEADS, "bfloat16")
    kwargs = {"batch": Batch(lengths=lengths), "method": method}
    result = mlx_ops.gdn_layer(*to_mlx(args), **kwargs)
    assert sum("gdn_finish" in name for name, _ in simulated) == 3
    assert worst_error("gdn_layer", result, args, kwargs) <= 1e-2


def test_fmax_drops_nan(simulated, mx, mlx_ops):
    """A token whose logit is NaN has no weight."""
    logits = mx.array([[[0.0, math.nan, 0.0, 0.0]]])
    none = mx.zeros((1, 0, 1), mx.int32)
    draft = Draft(none[..., 0], none, none.astype(mx.float32), None)
    for uniform, token in ((0.1, 0), (0.5, 2), (0.9, 3)):
        verdict = mlx_ops.accept(logits, draft, temperature=1.0, uniforms=[[uniform]])
        assert verdict.anchors.item() == token
