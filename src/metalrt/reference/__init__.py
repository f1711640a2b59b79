"""A plain float64 NumPy twin of each op, with the same name and arguments."""

from metalrt.reference._gdn import (
    causal_conv1d,
    compute_g_beta,
    gated_delta_rule,
    gdn_gating,
    gdn_layer,
)
from metalrt.reference._indexer import indexer_scores, indexer_topk
from metalrt.reference._speculation import accept, dflash2_select, verify_rows
from metalrt.reference._topk import topk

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
