"""An Apple GPU's thread has 128 registers, so no Metal schedule may hold more than 96 floats.

The counts follow each kernel's arrays from its template arguments. test_spills.py checks the
heaviest forms, and the products, with a compiler.
"""

import itertools

import pytest

from metalrt import ops
from metalrt._plan.plan import Target
from metalrt._shading.kernels import signatures
from tests.support.plans import packed, plan_of

TILE = 8  # floats a thread
FILTER = 28  # four channels' taps and past inputs
HELD = {
    # The state, a chunk's values, recalls and outputs, and two factors.
    "delta_scan": lambda t: t["Width"] // 16 // t["Parts"] * TILE + 8 * TILE + 60 * t["Ahead"],
    # The state, and a window of four channels. Keys of 256 take two such, filtered in turn.
    "delta_steps": lambda t: (
        t["Columns"] * t["Keys"] // 8 + 4 * t["Tokens"] * -(-t["Keys"] // 128) + FILTER * t["Fused"]
    ),
    # The keys, their products and totals, and a factor of heads.
    "indexer_scores": lambda t: (
        t["KeyTiles"] * (t["Steps"] // (1 if t["Held"] == "float" else 2) + 2) * TILE + TILE
    ),
    # The queries, their sums, the scores, and two factors.
    "attention_tiles": lambda t: (2 * t["Steps"] + t["KeyTiles"] + 2) * TILE + 32 * t["Ahead"],
    # The rows' queries, sums and scores, and the keys and values in flight.
    "attention_vector": lambda t: (
        t["Rows"] * (16 * slices(t) + t["Depth"])
        + t["Depth"] * slices(t) * (8 if "16" in t["Type"] else 16)
    ),
}


def floats_held(kernel):
    values = (int(x) if x.isdigit() else {"true": 1, "false": 0}.get(x, x) for x in kernel.template)
    return HELD[kernel.name](dict(zip(signatures()[kernel.name].template, values, strict=True)))


def slices(template):
    return 2 if template["Dim"] in (2, 512) else 1


def calls(dim, dtype, rows, tokens):
    def shaped(*shape):
        return packed(rows, tokens, *shape, dtype=dtype)

    heads, gates, weight = shaped(32, dim), shaped(32), packed(32, dtype=dtype)
    state, cache = (
        packed(rows, 32, dim, dim, dtype="float32"),
        packed(rows, 99, 32, dim, dtype=dtype),
    )
    conv = packed(96 * dim, 4, dtype=dtype)
    weights = ops.GDNWeights(conv, weight, weight, packed(dim, dtype=dtype))
    layer = shaped(96 * dim), heads, gates, gates, weights, packed(rows, *conv.shape, dtype=dtype)
    for method in ("auto", "chunked"):
        yield ops.gated_delta_rule, (heads, heads, heads, gates, gates, state), {"method": method}
        yield ops.gdn_layer, (*layer, state), {"method": method}
    yield ops.indexer_scores, (heads, packed(rows, 999, dim, dtype=dtype), gates), {}
    yield ops.attention, (heads, heads, heads, cache, cache, 0), {}
    wide, cache = shaped(32, 2 * dim), packed(rows, 99, 32, 2 * dim, dtype=dtype)
    yield ops.attention, (wide, wide, wide, cache, cache, 0), {}


@pytest.mark.parametrize("has_matrix", [True, False])
def test_no_metal_schedule_holds_more_than_96_floats_a_thread(has_matrix):
    target, seen = Target("metal", 10, has_matrix), set()
    shapes = (24, 64, 128, 192, 256), ("float32", "bfloat16"), (1, 32), (2, 512)
    for op, args, options in itertools.chain(*itertools.starmap(calls, itertools.product(*shapes))):
        seen.update(step.kernel for step in plan_of(target, op, *args, **options).dispatches)
    assert {kernel.name for kernel in seen} >= set(HELD) - (
        set() if has_matrix else {"attention_tiles"}
    )
    for kernel in (kernel for kernel in seen if kernel.name in HELD):
        assert floats_held(kernel) <= 96, str(kernel)
