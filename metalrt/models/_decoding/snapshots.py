"""Where in a prompt to take snapshots, and which of the old ones to keep.

One snapshot can be as large as thousands of tokens' keys, so a decoder has only a few. They go
where the next prompt is likely to part from this one.
"""

from collections.abc import Collection, Sequence

from metalrt.models._decoding.pool import Match, PagePool

# A snapshot outlives a later prompt that passes it: never; until the next question; always.
PASSING, QUESTION, SYSTEM = range(3)
_REWRITTEN = 16  # tokens at a prompt's end, which hold a template's generation prompt


def _continues(hit: Match) -> bool:
    """Whether a prompt only adds to the last one, as a tool's result does."""
    return bool(hit.snapshots) and hit.snapshots[-1].prompt <= hit.shared


def choose(
    tokens: Sequence[int], hit: Match, start: int, turn_ends: Collection[int], page_size: int
) -> dict[int, int]:
    """The positions after `start` that deserve a snapshot, each with its rank.

    They are multiples of the page size, where cutting a prompt changes no bit on the CPU.
    """
    ends = [i + 1 for i in range(start, len(tokens)) if tokens[i] in turn_ends]
    # A template may drop the thinking of all answers since the last question.
    wanted = [(len(tokens) - _REWRITTEN, PASSING if _continues(hit) else QUESTION)]
    wanted += [(end, QUESTION) for end in (hit.shared, *ends[-2:-1])]
    if ends and not any(token in turn_ends for token in tokens[:start]):
        wanted.append((ends[0], SYSTEM))
    floored = ((min(end, len(tokens) - 1) // page_size * page_size, rank) for end, rank in wanted)
    return {position: rank for position, rank in floored if position > start}


def review(pool: PagePool, hit: Match) -> None:
    """Keeps the snapshots of a hit that may serve again, and offers the others for eviction."""
    least = QUESTION if _continues(hit) else SYSTEM
    for snapshot in reversed(hit.snapshots):
        pool.reorder(snapshot, keep=snapshot.rank >= least or snapshot is hit.snapshots[-1])
