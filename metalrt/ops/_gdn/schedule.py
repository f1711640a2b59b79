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
from metalrt.ops._gdn.tuned import Fusion
from metalrt.ops._shared.sequences import INT32_MAX, is_uniform

Method = Literal["auto", "recurrent", "chunked"]

# With "auto", up to 16 tokens are stepped through, and so have the same bits as single steps.
CHUNKED_FROM: dict[Method, int] = {"auto": 17, "recurrent": INT32_MAX, "chunked": 1}


def _split(
    p: Planner, rule: DeltaRuleParams, method: Method, dtype: str
) -> tuple[DeltaRuleParams, bool, bool]:
    """Sets `chunked_from`, and says whether any sequence may be long, and whether any short."""
    least = CHUNKED_FROM[method]
    if method == "auto":
        least = max(least, chunked.pays_from(p.target, rule, dtype))
    any_long = rule.batch.max_tokens >= least
    return rule._replace(chunked_from=least), any_long, not (any_long and is_uniform(rule.batch))


def _add_short(p: Planner, rule: DeltaRuleParams, fusion: Fusion | None = None) -> None:
    (decode.add_step if decode.takes_step(rule, fusion) else steps.add_steps)(p, rule, fusion)


def add_rule(p: Planner, rule: DeltaRuleParams, method: Method) -> None:
    dtypes = {given(x).dtype for x in (rule.q, rule.k, rule.v)}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
    rule, any_long, any_short = _split(p, rule, method, dtype)
    if any_long:
        chunked.add_chunks(p, rule, dtype)
    if any_short:
        _add_short(p, rule)


def add_layer(p: Planner, layer: LayerParams, conv: ConvParams, rule: DeltaRuleParams) -> None:
    """Short sequences take one fused kernel. Long ones take the convolution, the gates and the
    chunked rule in turn. A last dispatch applies the norm to both, and advances the conv state.
    """
    qkv, a, b, a_log, dt_bias = map(given, (conv.x, layer.a, layer.b, layer.a_log, layer.dt_bias))
    rule, any_long, any_short = _split(p, rule, "auto", qkv.dtype)

    def outputs(wanted: bool) -> Layout | None:
        return p.scratch(given(layer.z).shape, "float32") if wanted and layer.outputs else None

    of_long = outputs(any_long)
    if any_long:
        mixed = p.scratch(qkv.shape, "float32")
        runs.add_conv(p, conv._replace(y=mixed, outputs=True, in_place=False), rule.chunked_from)
        g, beta = p.scratch(a.shape, "float32"), p.scratch(a.shape, "float32")
        add_gating(p, (a, b, a_log, dt_bias), (g, beta))
        keys, values = (rule.key_heads, rule.key_dim), (rule.value_heads, rule.value_dim)
        q, k, v = (
            mixed.narrow(2, index * keys[0] * keys[1], heads * size).split(2, heads, size)
            for index, (heads, size) in enumerate((keys, keys, values))
        )
        chunked.add_chunks(p, rule._replace(q=q, k=k, v=v, g=g, beta=beta, o=of_long), qkv.dtype)
    of_short = outputs(any_short)
    if any_short:
        _add_short(p, rule._replace(g=a, beta=b, o=of_short), Fusion(conv, a_log, dt_bias))
    if decode.takes_finish(layer, conv):
        decode.add_finish(p, layer, conv, of_short)
    else:
        runs.add_finish(p, layer._replace(chunked_from=rule.chunked_from), conv, of_short, of_long)
