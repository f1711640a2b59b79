"""The scoring and selection of transformers' DeepSeek-V4 indexer, on metalrt's indexer ops."""

from typing import NoReturn

import torch

from metalrt.integrations._torch import library

_TILE_SCORES = 1 << 25  # a prefill holds at most this many scores at a time


class _ReachedScorer(Exception):
    """Carries the scorer's arguments out of the stock `forward`."""


class _UntilScorer:
    """Stands in for an indexer, so that its own `forward` projects, compresses and caches.

    Those steps differ between releases of transformers, and all come before the scorer.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> object:
        return getattr(self._module, name)

    def scorer(self, q: torch.Tensor, keys: torch.Tensor, hidden: torch.Tensor) -> NoReturn:
        raise _ReachedScorer(q, keys, hidden)


def _tokens_seen(
    position_ids: torch.Tensor, mask: torch.Tensor | None, queries: int
) -> torch.Tensor:
    """For each query, the tokens of its sequence up to and including it; 0 for padding."""
    if not isinstance(mask, torch.Tensor):  # older releases go by position
        return position_ids + 1
    counts = mask[:, -(queries + 1) :]  # this mask is a running count
    return counts[:, 1:] * (counts[:, 1:] > counts[:, :-1])


def _select(
    q: torch.Tensor,
    keys: torch.Tensor,
    weights: torch.Tensor,
    seen: torch.Tensor,
    k: int,
    ratio: int,
) -> torch.Tensor:
    rows, queries = seen.shape
    if queries == 1:
        return library.indexer_topk(q, keys, weights, k=k, start_pos=seen[:, 0] - 1, ratio=ratio)

    # Padding may lie anywhere, and looking would wait for the GPU. So the scores cover the most
    # that each query could see, and the selection takes its exact length.
    steps = torch.arange(1, queries + 1, dtype=torch.int32, device=seen.device)
    start, lengths = (seen - steps).amax(1).clamp_min(0), seen // ratio
    size = max(1, _TILE_SCORES // (rows * keys.shape[1]))
    tiles = []
    for first in range(0, queries, size):
        tile = slice(first, first + size)
        scores = library.indexer_scores(
            q[:, tile], keys, weights[:, tile], start_pos=start + first, ratio=ratio
        )
        values, indices = library.topk(scores.flatten(0, 1), lengths[:, tile].flatten(), k=k)
        tiles.append(indices.masked_fill_(values == -torch.inf, -1).unflatten(0, (rows, -1)))
    return torch.cat(tiles, 1)


def forward(
    module: torch.nn.Module,
    hidden_states: torch.Tensor,
    q_residual: torch.Tensor,
    position_ids: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    try:
        stock = type(module).forward
        return stock(_UntilScorer(module), hidden_states, q_residual, position_ids, *args, **kwargs)
    except _ReachedScorer as reached:
        q, keys, hidden = reached.args

    rows, queries = q.shape[:2]
    k = min(module.index_topk, keys.shape[1])
    if not k:
        return q.new_empty((rows, queries, 0), dtype=torch.long)
    if q.dtype != keys.dtype:
        q, keys = q.float(), keys.float()
    mask = args[0] if args else kwargs.get("attention_mask")
    seen = _tokens_seen(position_ids, mask, queries).int().expand(rows, queries)
    # The scorer's two scales are positive constants, which leave the order as it is.
    weights = module.scorer.weights_proj(hidden)
    return _select(q, keys, weights, seen, k, module.compress_rate).long()
