"""A plain float64 NumPy twin of each op, with the same name and arguments."""

from metalrt.ops._attention.reference import attention
from metalrt.ops._elementwise.reference import add, elementwise, multiply
from metalrt.ops._gdn.reference import (
    causal_conv1d,
    compute_g_beta,
    gated_delta_rule,
    gdn_gating,
    gdn_layer,
)
from metalrt.ops._indexer.reference import indexer_scores, indexer_topk
from metalrt.ops._linear.reference import embedding, experts, linear, mlp, moe, route, swiglu
from metalrt.ops._norm.reference import rms_norm
from metalrt.ops._sampling.reference import adjust_logits, logprobs, sample, uniforms
from metalrt.ops._speculation.reference import accept, dflash2_select, verify_rows
from metalrt.ops._topk.reference import topk

__all__ = [
    "accept",
    "add",
    "adjust_logits",
    "attention",
    "causal_conv1d",
    "compute_g_beta",
    "dflash2_select",
    "elementwise",
    "embedding",
    "experts",
    "gated_delta_rule",
    "gdn_gating",
    "gdn_layer",
    "indexer_scores",
    "indexer_topk",
    "linear",
    "logprobs",
    "mlp",
    "moe",
    "multiply",
    "rms_norm",
    "route",
    "sample",
    "swiglu",
    "topk",
    "uniforms",
    "verify_rows",
]
