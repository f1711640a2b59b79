"""Chooses how many tokens a round drafts, from the measured acceptance and cost."""

from collections.abc import Sequence

_MEMORY = 0.98  # the share of the counts that outlives a round
_HOPE = 0.5  # imagined drafts at each depth, all accepted
_MARGIN = 1.05  # for what the costs leave out: choosing the tokens, and committing the states


class Depth:
    """Counts the drafts that were tried and accepted at each depth.

    The counts fade, so a depth that has failed looks hopeful again, and is tried now and then.
    """

    def __init__(self, rows: int) -> None:
        self._tried, self._accepted = [0.0] * (rows - 1), [0.0] * (rows - 1)

    def note(self, drafted: int, accepted: int) -> None:
        """Takes in one sequence's round. A draft after a rejected one was not tried."""
        for depth in range(min(drafted, accepted + 1)):
            self._tried[depth] += 1
            self._accepted[depth] += depth < accepted

    def rows(self, costs: Sequence[float]) -> int:
        """Of the next round, for the most tokens a second. `costs[d]` is a round with d drafts."""
        reached, tokens, speeds = 1.0, 1.0, [_MARGIN / costs[0]]
        for depth, cost in enumerate(costs[1:]):
            self._tried[depth] *= _MEMORY
            self._accepted[depth] *= _MEMORY
            reached *= (self._accepted[depth] + _HOPE) / (self._tried[depth] + _HOPE)
            tokens += reached
            speeds.append(tokens / cost)
        return 1 + speeds.index(max(speeds))
