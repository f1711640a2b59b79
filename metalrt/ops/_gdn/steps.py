"""Launches the gated delta rule token by token, for the sequences shorter than `chunked_from`."""

from metalrt._plan.layout import ceil_div
from metalrt._plan.planner import Planner
from metalrt.ops._gdn import kernels, variants
from metalrt.ops._gdn.kernels import ConvParams, DeltaRuleParams
from metalrt.ops._gdn.variants import ANY_FLOAT, COLUMNS, THREADS, Fusion

_WINDOW = 8
_WIDE = 4


def add_steps(p: Planner, rule: DeltaRuleParams, fusion: Fusion | None) -> None:
    """Unless it is fused, the kernel also zeroes the outputs outside every sequence."""
    batch, kind, keys = rule.batch, variants.step_type(rule, fusion), variants.padded_keys(rule)
    along_k, teams = variants.along_k(rule), kernels.TEAMS
    # With threadgroups to spare, wider slices share the work on q and k, and read longer rows.
    groups = batch.sequences * rule.value_heads * rule.value_dim // (teams * COLUMNS)
    can_widen = kind != ANY_FLOAT and keys <= 128 and rule.value_dim % (teams * _WIDE) == 0
    widens = can_widen and groups > 8 * p.target.cores and all(variants.moves_vectors(rule, _WIDE))
    columns, tokens = _WIDE if widens else COLUMNS, _WINDOW // 2 if kind == ANY_FLOAT else _WINDOW
    if not p.target.many_registers:  # the state and a window's inputs must fit together
        columns, tokens = (COLUMNS, tokens) if keys <= 128 else (1, _WINDOW // 2)
    loads, stores = variants.moves_vectors(rule, COLUMNS)
    conv, a_log, dt_bias = fusion or (ConvParams(batch), None, None)
    params = kernels.DeltaStepParams(
        group_size=rule.value_heads // rule.key_heads,
        slice_shift=(ceil_div(rule.value_dim, teams * columns) - 1).bit_length(),
        loads_vectors=loads,
        stores_vectors=stores,
        state_form=variants.state_form(conv.state),
        rule=rule,
        conv=conv,
        a_log=a_log,
        dt_bias=dt_bias,
    )
    kernels.delta_steps(
        p,
        params,
        (batch.sequences << params.slice_shift, params.group_size, rule.key_heads),
        THREADS,
        Type=kind,
        Keys=keys,
        Line=0 if kind == ANY_FLOAT else rule.key_dim if along_k else rule.value_dim,
        Columns=columns,
        Tokens=tokens,
        AlongK=along_k,
        Fused=fusion is not None,
        q_from=conv.x or rule.q,
        k_from=conv.x or rule.k,
        v_from=conv.x or rule.v,
        conv_state=conv.state,
    )
