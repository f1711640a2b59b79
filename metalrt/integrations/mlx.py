"""The ops inside MLX's lazy graph, and a patch for mlx-lm's models.

They are those of `metalrt.ops`, on MLX arrays. An MLX kernel writes only new arrays, so they take
no `out` and no `Batch.slots`, and an op with a state returns the new one after its result. Unless
MLX's default device is a Metal GPU, they evaluate their arguments and run on metalrt's CPU device.
"""

from metalrt import ops as _ops
from metalrt.integrations._mlx.ops import causal_conv1d, gated_delta_rule, gdn_layer
from metalrt.integrations._mlx.ops import stateless as _stateless
from metalrt.integrations._patches.mlx_lm import patch, unpatch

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
    "patch",
    "topk",
    "unpatch",
    "verify_rows",
]

accept = _stateless(_ops.accept)
compute_g_beta = _stateless(_ops.compute_g_beta)
dflash2_select = _stateless(_ops.dflash2_select)
gdn_gating = _stateless(_ops.gdn_gating)
indexer_scores = _stateless(_ops.indexer_scores)
indexer_topk = _stateless(_ops.indexer_topk)
topk = _stateless(_ops.topk)
verify_rows = _stateless(_ops.verify_rows)
