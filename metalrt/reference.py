"""A plain float64 NumPy twin of each op, with the same name and arguments."""

from metalrt.ops._gdn.reference import (
    causal_conv1d,
    compute_g_beta,
    gated_delta_rule,
    gdn_gating,
    gdn_layer,
)
from metalrt.ops._indexer.reference import indexer_scores, indexer_topk
from metalrt.ops._speculation.reference import accept, dflash2_select, verify_rows
from metalrt.ops._topk.reference import topk

__all__ = [
    "accept",
    "causal_conv1d",
    "compute_g_beta",
    "dflash2_select",
    "gated_delta_rule",
    "gdn_gating",
    "gdn_layer",
    "indexer_scores",
    "indexer_topk",
    "topk",
    "verify_rows",
]
