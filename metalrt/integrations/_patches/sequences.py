"""Finds the sequences in a call of a transformers model, whether they are padded or packed."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad
from transformers.cache_utils import Cache

KEYWORD = "metalrt_sequences"  # under which a model's layers get its Sequences

_Given = Mapping[str, object]  # a call's arguments, by name


class Sequences(NamedTuple):
    """Where the sequences lie in tokens [B, T]. By default each row is one."""

    offsets: Tensor | None = None  # as in Batch, for the rows laid end to end
    lengths: Tensor | None = None
    order: Tensor | None = None  # [B, T]: first moves each row's padding to its front


_WHOLE_ROWS = Sequences()


def require(condition: Tensor, message: str) -> None:
    """Waits for the device, except in compiled code."""
    if is_compiling():
        torch._assert_async(condition.all(), message)
    elif not condition.all():
        raise ValueError(message)


def row_ends(lengths: Tensor, tokens: int) -> Sequences:
    """The last `lengths` tokens of each row."""
    if tokens == 1:
        return Sequences(lengths=lengths)
    rows = torch.arange(lengths.shape[0] + 1, dtype=torch.int32, device=lengths.device)
    return Sequences(tokens * rows + pad(tokens - lengths, (0, 1)), lengths)


def _padded(live: Tensor) -> Sequences:
    offsets, lengths, _ = row_ends(live.sum(1, dtype=torch.int32), live.shape[1])
    order = None if offsets is None else live.byte().argsort(dim=1, stable=True)
    return Sequences(offsets, lengths, order)


# A packing is described by `starts`, [B, T], which is true at the first token of each sequence.
def _packed(starts: Tensor) -> Sequences:
    return Sequences(pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int())


def _changes(values: Tensor) -> Tensor:
    return pad(values[:, 1:] != values[:, :-1], (1, 0), value=True)


def _first_tokens(starts: Tensor) -> Tensor:
    """For each token, where its sequence starts."""
    return (torch.arange(starts.shape[1], device=starts.device) * starts).cummax(1).values


def _tensor(given: _Given, name: str) -> Tensor | None:
    value = given.get(name)
    return value if isinstance(value, Tensor) else None


def _marked_starts(x: Tensor, given: _Given) -> Tensor | None:
    """By the keywords that transformers hands on to its kernels."""
    bounds: Tensor | None = given.get("cu_seq_lens_q")
    indices: Tensor | None = given.get("seq_idx")
    if bounds is None:
        return None if indices is None else _changes(indices.to(x.device).expand(x.shape[:2]))
    rows, tokens = x.shape[:2]
    starts = x.new_zeros(rows * tokens + 1, dtype=torch.bool)
    starts = starts.index_fill(0, bounds.to(x.device, torch.long), True)[:-1].view(rows, tokens)
    return pad(starts[:, 1:], (1, 0), value=True)


def _counted_starts(x: Tensor, positions: Tensor | None, any_break: bool) -> Tensor | None:
    """By positions that go back to 0, or with `any_break`, that do anything but count."""
    if positions is not None and positions.ndim == 3:  # three axes, perhaps after the text's own
        positions = positions[0] if len(positions) == 4 else None
    if positions is None:
        return None
    later = positions.diff(dim=1) != 1 if any_break else positions[:, 1:] == 0
    return pad(later, (1, 0), value=True).to(x.device).expand(x.shape[:2])


def _if_packed(starts: Tensor | None, refused: bool) -> Tensor | None:
    """None if each row is one sequence, as far as compiled code can tell."""
    if starts is None or starts.shape[1] == 1:
        return None
    if refused:
        require(~starts[:, 1:], "packed sequences cannot share a cache; pass use_cache=False")
        return None
    return starts if is_compiling() or starts[:, 1:].any() else None


def _apart_from_padding(starts: Tensor, live: Tensor) -> Tensor:
    """Makes each run of padding a sequence of its own, which no other can then see."""
    before = live.cumsum(1) - live.long()
    resumes = live & _changes(live) & (before > before.gather(1, _first_tokens(starts)))
    require(~resumes, "a packed sequence must have no padding between its tokens")
    return starts | _changes(live)


def of_layer(x: Tensor, mask: Tensor | None, cache: Cache | None, given: _Given) -> Sequences:
    """From a layer's own arguments, where `prepare` has passed nothing."""
    starts = _if_packed(_marked_starts(x, given), refused=cache is not None)
    live = None if mask is None else mask.bool().expand(x.shape[:2])
    if starts is not None:
        return _packed(starts if live is None else _apart_from_padding(starts, live))
    return _WHOLE_ROWS if live is None else _padded(live)


def _for_packing(x: Tensor, starts: Tensor, mask: Tensor | None, given: _Given) -> _Given:
    """transformers' attention finds packing by the positions, but only with no mask or cache."""
    changes: dict[str, object] = {"use_cache": False}
    if mask is not None:
        starts = _apart_from_padding(starts, mask[:, -x.shape[1] :])
        changes["attention_mask"] = None
    positions = _tensor(given, "position_ids")
    if positions is None or mask is not None or given.get("attention_mask") is None:
        counted = torch.arange(x.shape[1], device=x.device) - _first_tokens(starts)
        if positions is not None and positions.ndim == 3:
            counted = torch.cat([counted[None], positions[-3:].expand(3, *counted.shape)])
        changes["position_ids"] = counted
    return changes | {KEYWORD: _packed(starts)}


def _for_padding(x: Tensor, mask: Tensor, cache: Cache | None, given: _Given) -> _Given:
    tokens, width = x.shape[1], mask.shape[1]
    # A static cache's mask may go on past this call's tokens.
    past = max(width - tokens, 0) if cache is None else cache.get_seq_length()
    places = torch.arange(tokens, device=x.device) + past
    columns = places.clamp_max(width - 1)
    changes: dict[str, object] = {}
    if given.get("position_ids") is None:
        skipped = (~mask & (mask.cumsum(1) > 0)).cumsum(1)  # leading padding shifts all alike
        changes["position_ids"] = places - skipped[:, columns]
    live = mask[:, columns]
    # On a GPU looking is a wait, which transformers makes for a prompt anyway.
    looks = not is_compiling() and (tokens > 1 or live.is_cpu)
    return changes | {KEYWORD: _WHOLE_ROWS if looks and live.all() else _padded(live)}


def prepare(
    names: tuple[str, ...], model: torch.nn.Module, args: tuple[object, ...], kwargs: _Given
) -> tuple[tuple[()], _Given] | None:
    """The forward pre-hook of a stack of layers, whose parameters are `names`.

    Its layers get no positions, and no mask for a single token. And the attention between them
    must keep the sequences apart too.
    """
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    x = _tensor(given, "input_ids" if given.get("inputs_embeds") is None else "inputs_embeds")
    if x is None:
        return None
    cache: Cache | None = given.get("past_key_values" if given.get("cache") is None else "cache")
    mask, unmasked = _tensor(given, "attention_mask"), given.get("attention_mask") is None
    mask = mask.to(x.device, torch.bool) if mask is not None and mask.ndim == 2 else None

    starts = _if_packed(_marked_starts(x, given), refused=cache is not None)
    if starts is None and x.shape[1] > 1 and (unmasked or (mask is None and cache is None)):
        caches = model.config.use_cache if given.get("use_cache") is None else given["use_cache"]
        any_break = unmasked and cache is None and not caches  # transformers' own rule
        starts = _counted_starts(x, _tensor(given, "position_ids"), any_break)
        starts = _if_packed(starts, refused=cache is not None or bool(caches and is_compiling()))
    if starts is not None:
        return (), {**given, **_for_packing(x, starts, mask, given)}
    return None if mask is None else ((), {**given, **_for_padding(x, mask, cache, given)})
