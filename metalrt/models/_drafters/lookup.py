"""Drafts with no weights, by continuing an earlier match of a sequence's last tokens.

This is Apoorv Saxena's prompt lookup decoding.
"""

ROWS = 8
_SHORTEST = 3  # a shorter match is too often chance, and each row has a price


class Lookup:
    """An index of one sequence's tokens, which only grow."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._ends: dict[tuple[int, ...], int] = {}  # where each run of tokens last ended
        self._indexed = _SHORTEST

    def draft(self) -> list[int]:
        """Up to ROWS - 1 tokens: the longer the match, the more."""
        tokens, length = self._tokens, len(self._tokens)
        for end in range(self._indexed, length):
            self._ends[tuple(tokens[end - _SHORTEST : end])] = end
        self._indexed = max(self._indexed, length)
        end = self._ends.get(tuple(tokens[-_SHORTEST:]), 0)
        matched = 0
        while matched < min(end, ROWS + 1) and tokens[end - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A match that reaches the end goes round again.
        return [tokens[end + i % (length - end)] for i in range(matched - _SHORTEST + 1)]


class LookupDrafter:
    """Guesses in Python, from an index for each slot. So no round can be queued ahead."""

    rows = ROWS

    def __init__(self) -> None:
        self._indexes: dict[int, Lookup] = {}

    def prepare(self, slot: int, tokens: list[int]) -> list[int]:
        """The guesses after a slot's tokens. While it is the same list, it has only grown."""
        if slot not in self._indexes or self._indexes[slot]._tokens is not tokens:
            self._indexes[slot] = Lookup(tokens)
        return self._indexes[slot].draft()
