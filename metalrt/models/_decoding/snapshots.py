"""Where in a prompt to take snapshots, and which of the old ones to keep.

One snapshot can be as large as thousands of tokens' keys, so a decoder has only a few. They go
where the next prompt is likely to part from this one.
"""

import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from metalrt.models._decoding.pool import Match, PagePool, Rank
from metalrt.models._decoding.request import Request

_REWRITTEN = 16  # tokens at a prompt's end, which hold a template's generation prompt


class Markers(NamedTuple):
    """The tokens that end a message of a chat, and those that show it to be a tool's result."""

    turn_ends: Collection[int] = ()
    tool_results: Collection[int] = ()


def _ends_in_question(tokens: Sequence[int], markers: Markers) -> bool:
    """Whether the last message is anything but a tool's result."""
    ends = 0
    for token in reversed(tokens):
        ends += token in markers.turn_ends
        if token in markers.tool_results or ends == 2:
            return token not in markers.tool_results
    return True


def plan(pool: PagePool, request: Request, hit: Match, markers: Markers) -> dict[int, Rank]:
    """The positions in the rest of a prompt that deserve a snapshot, each with its rank."""
    tokens, start, size = request.tokens, request.computed, pool.page_size
    # The next question may drop the thinking of all answers since the last one.
    last = Rank.QUESTION if _ends_in_question(tokens, markers) else Rank.USUAL
    wanted = []  # each is an end, the multiple that it is rounded down to, and a rank
    # A shorter prompt costs less to compute again than a snapshot costs to take.
    if len(tokens) - start > size + size // 4:
        ends = [i + 1 for i in range(start, len(tokens)) if tokens[i] in markers.turn_ends]
        wanted += [(end, size, Rank.SPARE) for end in ends[-2:-1]]
        wanted.append((hit.shared, size, Rank.USUAL))
        # The next prompt is known to share a chat's whole messages, so it is cut at their end.
        if ends and len(tokens) - ends[-1] <= _REWRITTEN:
            wanted.append((ends[-1], 1, last))
        else:
            wanted.append((len(tokens) - _REWRITTEN, size // 4, last))
        if ends and not any(token in markers.turn_ends for token in tokens[:start]):
            wanted.append((ends[0], 1, Rank.SYSTEM))
    floored = ((min(end, len(tokens) - 1) // step * step, rank) for end, step, rank in wanted)
    chosen = {position: rank for position, rank in floored if position > start}
    if hit.snapshots:
        _review(pool, request, hit, last, replaced=bool(chosen))
    return chosen


def _review(pool: PagePool, request: Request, hit: Match, last: Rank, replaced: bool) -> None:
    """Keeps the snapshots of a hit that may serve again, and offers the others for eviction."""
    resumed = hit.snapshots[-1]
    questions = [snapshot for snapshot in hit.snapshots if snapshot.rank is Rank.QUESTION]
    kept = {resumed: max(resumed.rank, Rank.USUAL if replaced else last)}
    # The next turn of a chat leaves the last one behind. After a branch, more may part there.
    if hit.shared >= resumed.prompt - _REWRITTEN:
        kept[resumed] = Rank.SPARE if replaced else last
        for snapshot in pool.snapshots():
            if snapshot.arrival == resumed.arrival and snapshot.rank < Rank.SYSTEM:
                snapshot.rank = Rank.OBSOLETE
    if questions and last is not Rank.QUESTION:
        kept[questions[-1]] = Rank.QUESTION
    kept |= {snapshot: Rank.SYSTEM for snapshot in hit.snapshots if snapshot.rank is Rank.SYSTEM}
    for snapshot, rank in kept.items():
        pool.renew(snapshot, rank, request.arrival)
        if rank in (Rank.SPARE, Rank.SYSTEM):  # whoever resumes here next is another branch
            snapshot.prompt = sys.maxsize
