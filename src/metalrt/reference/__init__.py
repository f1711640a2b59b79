"""A plain float64 NumPy twin of each op, with the same name and arguments."""

from metalrt.reference._gdn import (
    causal_conv1d,
    compute_g_beta,
    gated_delta_rule,
    gdn_gating,
    gdn_layer,
)

__all__ = [
    "causal_conv1d",
    "compute_g_beta",
    "gated_delta_rule",
    "gdn_gating",
    "gdn_layer",
]
