"""Finds the forms of the kernels that Metal can be asked for, by sweeping the ops' planners.

The arrays are only layouts. Each family varies what its template arguments follow from.
"""

import functools
from itertools import chain, combinations, product

import numpy as np

from metalrt import Batch, ops
from metalrt._dtypes import FLOATS
from metalrt._plan.layout import Layout
from metalrt._shading.kernels import signatures
from metalrt.ops._linear import sources
from metalrt.ops._linear.layout import Encoding, arrange
from tests.shaders.simulator.instantiations import METAL_TARGETS, instantiations
from tests.support.plans import packed, plan_of


def _call(function, *args, **kwargs):
    return lambda target: plan_of(target, function, *args, **kwargs)


def _floats(*shape):
    return packed(*shape, dtype="float32")


def _transposed(*shape, dtype="float32"):
    stored = packed(*shape[:-2], shape[-1], shape[-2], dtype=dtype)
    *outer, rows, columns = stored.byte_strides
    return Layout("", 0, shape, (*outer, columns, rows), dtype)


def _attention():
    for dtype, dim, tokens, heads in product(FLOATS, (21, 64, 128, 256, 512), (1, 8, 64), (2, 128)):
        x, cache = _floats(1, tokens, heads, dim), packed(1, 99, heads, dim, dtype=dtype)
        yield _call(ops.attention, x, x, x, cache, cache, 0)


def _indexer():
    for dtype, dim in product(FLOATS, (*range(32, 257, 32), *range(31, 257, 32))):
        q, keys = packed(1, 2, 32, dim, dtype=dtype), packed(1, 99, dim, dtype=dtype)
        yield _call(ops.indexer_scores, q, keys, _floats(1, 2, 32))


def _convolutions():
    for dtype, layout, tokens, activation in product(
        FLOATS, (packed, _transposed), (2, 99), ("silu", None)
    ):
        x, weight = layout(1, tokens, 64, dtype=dtype), packed(64, 4, dtype=dtype)
        yield _call(ops.causal_conv1d, x, weight, activation=activation)


def _delta_rule(dtype, key_dim, value_dim, layout, rows, tokens, **options):
    def shaped(*shape):
        return packed(rows, tokens, *shape, dtype=dtype)

    keys, values, gates = shaped(2, key_dim), shaped(2, value_dim), shaped(2)
    state, channels = layout(rows, 2, key_dim, value_dim), 4 * key_dim + 2 * value_dim
    conv, norm = packed(channels, 4, dtype=dtype), packed(value_dim, dtype=dtype)
    weights = ops.GDNWeights(conv, _floats(2), _floats(2), norm)
    states = packed(rows, channels, 4, dtype=dtype), state
    yield _call(ops.gated_delta_rule, keys, keys, values, gates, gates, state, **options)
    yield _call(ops.gdn_layer, shaped(channels), values, gates, gates, weights, *states, **options)


def _gdn():
    """`Line` may be the length of any head of values, so those here are samples."""
    yield from _convolutions()
    for sizes in product(FLOATS, (64, 128, 256), (35, 32, 64, 128, 256)):
        yield from _delta_rule(*sizes, _floats, 1, 512, method="chunked")
        for layout in (_floats, _transposed):
            yield from _delta_rule(*sizes, layout, 1, 8)
            for rows, slotted in product((1, 256), (False, True)):
                batch = Batch(slots=np.arange(rows, dtype=np.int32)) if slotted else None
                yield from _delta_rule(*sizes, layout, rows, 1, batch=batch)


def _weight(encodings, *shape):
    packing = arrange([(encoding, shape) for encoding in encodings])
    return ops.Weight._of(packed(packing.nbytes, dtype="uint8"), packing)


def _linear():
    """Each format alone, and joined ones with two kinds of codes or with all."""
    mlx = product(set(sources._MLX_CODES.values()), sources._MLX_GROUP_SHIFTS.values(), FLOATS)
    formats = {Encoding(codes, True, 0, shift, dtype) for codes, shift, dtype in mlx}
    formats = sorted(formats | {type.layout for type in sources.GGUF_TYPES.values()})
    kinds = list({encoding.codes: encoding for encoding in formats}.values())
    for encodings in (*combinations(formats, 1), *combinations(kinds, 2), kinds):
        weight, experts = _weight(encodings, 4096, 256), _weight(encodings[:1], 2, 512, 512)
        inputs = product((1, 2, 8, 16, 32, 64), ("float32", "bfloat16"))
        for rows, dtype in [(1, "float32"), (8, "float32")] if len(encodings) == 2 else inputs:
            yield _call(ops.linear, packed(rows, 256, dtype=dtype), weight)
        router, others = _weight(encodings[:1], 2, 512), _weight(encodings[-1:], 512, 512)
        shared = others, others, others, _floats(512)
        yield _call(ops.moe, _floats(1, 512), router, *[experts] * 3, k=2, shared=shared)


def _norm():
    for dtype, width in product(FLOATS, (64, 2048, 4096)):
        for gain in _floats(width), packed(width, dtype=dtype):
            yield _call(ops.rms_norm, packed(1, width, dtype=dtype), gain)


def _speculation():
    shapes = (1, 8, 64), (99, 64), (99, 64)
    for dtypes in product(FLOATS, repeat=3):
        factors = (packed(*shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        yield _call(ops.dflash2_select, _floats(1, 8, 99), *factors, packed(1, dtype="int32"))


# The doctor's cases reach every form of the other families.
_SWEEPS = {
    "attention": _attention,
    "gdn": _gdn,
    "indexer": _indexer,
    "linear": _linear,
    "norm": _norm,
    "speculation": _speculation,
}


@functools.cache
def _swept(family):
    calls = product(_SWEEPS.get(family, tuple)(), METAL_TARGETS)
    return {dispatch.kernel for call, target in calls for dispatch in call(target).dispatches}


def _of_file(file, kernels):
    return {kernel for kernel in kernels if signatures()[kernel.name].file == file}


def usual_forms(file):
    """Those of a shader file's kernels that the doctor's cases plan."""
    return _of_file(file, chain(*map(instantiations, METAL_TARGETS)))


def forms(file):
    return usual_forms(file) | _of_file(file, _swept(file.partition("/")[0]))


def samples(file):
    """The usual forms, and enough others for each value of each template argument.

    `Set` and `Known` are left aside: they are only numbers in expressions, and have many values.
    """

    def values(kernel):
        arguments = zip(signatures()[kernel.name].template, kernel.template, strict=True)
        return {(kernel.name, *pair) for pair in arguments if pair[0] not in ("Set", "Known")}

    chosen = usual_forms(file)
    seen = set().union(*map(values, chosen))
    for kernel in sorted(forms(file)):
        if not values(kernel) <= seen:
            chosen.add(kernel)
            seen |= values(kernel)
    return chosen
