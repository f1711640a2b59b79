"""Says which shapes run which kernels on a GPU.

A sequence of at least `chunked_from` tokens takes the chunked form, and a shorter one is stepped
through. The stepping kernels have twins for one token a sequence, which give the same bits.
"""

from typing import Literal

from metalrt._plan.layout import Layout, given
from metalrt._plan.planner import Planner
from metalrt.ops._gdn import chunked, decode, runs, steps
from metalrt.ops._gdn.gating import add_gating
from metalrt.ops._gdn.kernels import ConvParams, DeltaRuleParams, LayerParams
from metalrt.ops._gdn.passes import Scratch, passes
from metalrt.ops._gdn.variants import Fusion
from metalrt.ops._shared.sequences import INT32_MAX, is_uniform

Method = Literal["auto", "recurrent", "chunked"]
MatrixDtype = Literal["float16", "bfloat16"]

# With "auto", up to 16 tokens are stepped through, and so have the same bits as single steps.
CHUNKED_FROM: dict[Method, int] = {"auto": 17, "recurrent": INT32_MAX, "chunked": 1}


def _split(
    p: Planner, rule: DeltaRuleParams, method: Method, dtype: str, least_auto: int = 0
) -> tuple[DeltaRuleParams, bool, bool]:
    """Sets `chunked_from`, and says whether any sequence may be long, and whether any short."""
    least = CHUNKED_FROM[method]
    if method == "auto":
        least = max(least, least_auto, chunked.pays_from(p.target, rule, dtype))
    any_long = rule.batch.max_tokens >= least
    return rule._replace(chunked_from=least), any_long, not (any_long and is_uniform(rule.batch))


def _add_short(p: Planner, rule: DeltaRuleParams, fusion: Fusion | None = None) -> None:
    (decode.add_step if decode.takes_step(rule, fusion) else steps.add_steps)(p, rule, fusion)


def add_rule(p: Planner, whole: DeltaRuleParams, method: Method) -> None:
    dtypes = {given(x).dtype for x in (whole.q, whole.k, whole.v)}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    for part in passes(p, whole):
        rule, any_long, any_short = _split(p, part.rule(whole), method, dtype)
        if any_long:
            chunked.add_chunks(p, rule, dtype, part.scratch)
        if any_short:
            _add_short(p, rule)


def add_layer(
    p: Planner,
    layer: LayerParams,
    conv: ConvParams,
    rule: DeltaRuleParams,
    method: Method,
    factor: str,
) -> None:
    """`factor` is the dtype to which the chunked form may round its matrix operands."""
    outputs = rule.value_heads * rule.value_dim
    for part in passes(p, rule, conv.channels + 2 * outputs):
        z, y, a, b = map(part.cut, (layer.z, layer.y, layer.a, layer.b))
        own = layer._replace(batch=part.batch, z=z, y=y, a=a, b=b)
        _add_layer_pass(p, own, part.conv(conv), part.rule(rule), method, factor, part.scratch)


def _add_layer_pass(
    p: Planner,
    layer: LayerParams,
    conv: ConvParams,
    rule: DeltaRuleParams,
    method: Method,
    factor: str,
    scratch: Scratch,
) -> None:
    """Short sequences take one fused kernel. Long ones take the convolution, the gates and the
    chunked rule in turn. A last dispatch applies the norm to both, and advances the conv state.
    """
    qkv, a, b, a_log, dt_bias = map(given, (conv.x, layer.a, layer.b, layer.a_log, layer.dt_bias))
    # Stepping saves four dispatches, whose time shows most when the sequences do not fill the GPU.
    few = rule.batch.sequences * rule.value_heads < p.target.cores
    rule, any_long, any_short = _split(p, rule, method, factor, 72 if few else 40)
    if any_long and is_uniform(rule.batch._replace(slots=None)):
        any_short = False  # there is at most padding, whose outputs the last dispatch zeroes

    def outputs(name: str, wanted: bool) -> Layout | None:
        return scratch(name, given(layer.z).shape) if wanted and layer.outputs else None

    of_long = outputs("long", any_long)
    if any_long:
        mixed = scratch("mixed", qkv.shape)
        runs.add_conv(p, conv._replace(y=mixed, outputs=True, in_place=False), rule.chunked_from)
        g, beta = scratch("g", a.shape), scratch("beta", a.shape)
        add_gating(p, (scratch.rows("a", a), scratch.rows("b", b), a_log, dt_bias), (g, beta))
        keys, values = (rule.key_heads, rule.key_dim), (rule.value_heads, rule.value_dim)
        q, k, v = (
            mixed.narrow(2, index * keys[0] * keys[1], heads * size).split(2, heads, size)
            for index, (heads, size) in enumerate((keys, keys, values))
        )
        long = rule._replace(q=q, k=k, v=v, g=g, beta=beta, o=of_long)
        chunked.add_chunks(p, long, factor, scratch)
    of_short = outputs("short", any_short)
    if any_short:
        _add_short(p, rule._replace(g=a, beta=b, o=of_short), Fusion(conv, a_log, dt_bias))
    if not any_long and decode.takes_finish(layer, conv):
        decode.add_finish(p, layer, conv, of_short)
    else:
        runs.add_finish(p, layer._replace(chunked_from=rule.chunked_from), conv, of_short, of_long)
