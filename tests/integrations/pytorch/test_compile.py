"""The patched models and the ops under PyTorch's compiler and tracers."""

import pytest

from metalrt import ops
from tests.integrations.pytorch import models
from tests.integrations.pytorch.models import QWEN, assert_close, dispatches, new_cache

pytestmark = pytest.mark.usefixtures("inference")

_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# Inductor's vector headers take several times as long to compile as the model does.
_SCALAR = {"cpp.simdlen": 1, "cpp.vec_isa_ok": True}


@pytest.fixture(autouse=True)
def _fresh_compiler(torch):
    yield
    torch.compiler.reset()


@pytest.fixture
def library():
    from metalrt.integrations._torch import library

    return library


def test_the_library_ops_pass_opcheck(torch, place, library):
    def floats(*shape):
        return torch.randn(shape, device=place)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=place)

    inputs = floats(2, 3, 24), floats(2, 3, 2, 4), floats(2, 3, 2), floats(2, 3, 2)
    named = {"eps": 1e-6, "gate": "silu"}
    layer = (*inputs, floats(24, 4), floats(2), floats(2), floats(4), floats(2, 24, 4), None)
    state, indexer = floats(2, 2, 8, 4), (floats(2, 3, 2, 16), floats(2, 9, 16), floats(2, 3, 2))
    for op, arrays, options in (
        (library.gdn_layer, (*layer, state, None), named),
        (library.gdn_layer, (*layer, state, state * 0, None, ints(1, 3)), named),
        (library.indexer_scores, (*indexer, None, ints([1, 0, 1], [0, 0, 1])), {}),
        (library.indexer_topk, (*indexer, ints(4, 20)), {"k": 3, "ratio": 2}),
        (library.topk, (floats(2, 9), ints(9, 5)), {"k": 3}),
    ):
        torch.library.opcheck(op.overload, arrays, options)


@pytest.mark.slow
def test_a_compiled_model_gives_the_stock_tokens(torch, place, pair, prompt):
    """Inductor, which is slow, compiles the step. It must write the states where they lie."""
    from transformers import StaticCache

    (stock, patched), first = pair(**_TWO_LAYERS), prompt(2, 20)

    def greedy(prefill, decode):
        cache = StaticCache(stock.config, 32)
        tokens = [prefill(first, None, None, cache).logits[:, -1:].argmax(-1)]
        for _ in range(8):
            tokens.append(decode(tokens[-1], None, None, cache).logits.argmax(-1))
        return torch.cat(tokens, 1).tolist()

    expected, before = greedy(stock, stock), dispatches(place)
    assert greedy(patched, torch.compile(patched, fullgraph=True, options=_SCALAR)) == expected
    assert dispatches(place) >= before + 9
    assert len(set(expected[0])) > 2


def test_generate_replays_the_ops_in_a_cuda_graph(cuda, torch, integration):
    """With a static cache, transformers compiles the step by itself."""
    model = models.build(QWEN, "cuda", **_TWO_LAYERS)
    first = torch.arange(40, device="cuda").view(2, 20)
    options = {"attention_mask": (first > 0).long(), "max_new_tokens": 12, "do_sample": False}
    expected, before = model.generate(first, **options), dispatches("cuda")
    tokens = integration.patch(model).generate(first, cache_implementation="static", **options)
    assert tokens.equal(expected)
    assert before < dispatches("cuda") < before + 2 * 12, "the steps were not replayed"


def test_padding_and_packing_compile_whole_for_any_length(torch, place, pair, prompt):
    _, patched = pair("qwen3_next", **_TWO_LAYERS, mlp_only_layers=[0, 1], intermediate_size=32)
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(patched, backend=backend, fullgraph=True, dynamic=True)
    for length in (9, 14):
        tokens = prompt(2, length)
        mask, cache = (tokens % 3 > 0).long(), new_cache(patched)
        logits = compiled(tokens, mask, None, cache).logits
        assert_close(logits[mask > 0], patched(tokens, mask).logits[mask > 0])
        positions = torch.arange(length, device=place)[None] % 4
        options = {"position_ids": positions, "use_cache": False}
        assert_close(compiled(tokens, **options).logits, patched(tokens, **options).logits)
    assert [graph.code.count("metalrt.gdn_layer") for graph in graphs] == [1, 1]


def test_the_indexer_compiles_whole(torch, place, pair, prompt):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["compressed_sparse_attention"]}
    stock, patched = pair("deepseek_v4", **one_layer, mlp_layer_types=["moe"])
    patched.set_experts_implementation("batched_mm")  # the eager experts branch on data
    tokens, before = prompt(1, 24), dispatches(place)
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    assert_close(*(model(tokens, use_cache=False).logits for model in (compiled, stock)))
    assert dispatches(place) > before


def test_compiled_training_is_refused(torch, place):
    from metalrt.integrations.transformers import patch

    layer = patch(models.build(QWEN, place)).model.layers[0].linear_attn
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no backward pass"):
        torch.compile(layer, backend="eager", fullgraph=True)(torch.ones(1, 2, 64, device=place))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", ["make_fx", "make_fx before dispatch", "jit"])
def test_a_tracer_records_the_op_or_raises(torch, place, pair, tracer):
    from torch.fx.experimental.proxy_tensor import make_fx

    def trace(function, x):
        if tracer == "jit":
            return torch.jit.trace(function, x)
        return make_fx(function, pre_dispatch=tracer != "make_fx")(x)

    first, second = torch.randn(2, 1, 5, 64, device=place)
    with pytest.raises(ValueError, match="topk: scores must not be traced"):
        trace(lambda x: ops.topk(x, 2)[0], first)
    stock, patched = (model.model.layers[0].linear_attn for model in pair())
    assert_close(trace(patched, first)(second), stock(second))


def test_a_mode_that_only_watches_leaves_the_ops_alone(torch):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert ops.topk(torch.arange(5.0), 1)[1].item() == 4
