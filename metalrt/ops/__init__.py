"""The ops. Each runs where its arrays live, and returns the kind of its first argument."""

from metalrt.ops._attention.op import attention
from metalrt.ops._attention.rope import Rope
from metalrt.ops._elementwise.op import add, elementwise, multiply
from metalrt.ops._gdn.conv import causal_conv1d
from metalrt.ops._gdn.delta_rule import gated_delta_rule
from metalrt.ops._gdn.gating import compute_g_beta, gdn_gating
from metalrt.ops._gdn.layer import GDNWeights, gdn_layer
from metalrt.ops._indexer.op import indexer_scores, indexer_topk
from metalrt.ops._linear.mixture import experts, moe
from metalrt.ops._linear.products import embedding, linear, mlp, swiglu
from metalrt.ops._linear.routing import route
from metalrt.ops._linear.weight import Weight
from metalrt.ops._norm.op import rms_norm
from metalrt.ops._sampling.adjust_logits import adjust_logits
from metalrt.ops._sampling.logprobs import logprobs
from metalrt.ops._sampling.sample import sample
from metalrt.ops._sampling.uniforms import uniforms
from metalrt.ops._speculation.accept import accept
from metalrt.ops._speculation.dflash2_select import dflash2_select
from metalrt.ops._speculation.drafts import Draft, Verdict
from metalrt.ops._speculation.verify_rows import verify_rows
from metalrt.ops._topk.op import topk

__all__ = [
    "Draft",
    "GDNWeights",
    "Rope",
    "Verdict",
    "Weight",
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
