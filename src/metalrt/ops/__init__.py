"""The ops. Each runs where its arrays live, and returns the kind of its first argument."""

from metalrt.ops._conv import causal_conv1d
from metalrt.ops._delta_rule import gated_delta_rule
from metalrt.ops._gating import compute_g_beta, gdn_gating
from metalrt.ops._indexer import indexer_scores, indexer_topk
from metalrt.ops._layer import GDNWeights, gdn_layer
from metalrt.ops._topk import topk

__all__ = [
    "GDNWeights",
    "causal_conv1d",
    "compute_g_beta",
    "gated_delta_rule",
    "gdn_gating",
    "gdn_layer",
    "indexer_scores",
    "indexer_topk",
    "topk",
]
