"""Comparisons of prefixes, of tokens and of text."""

from collections.abc import Iterable, Sequence


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two lists, or of two tuples."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = min(2 * low + 1, (low + high + 1) // 2)
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def start_of_overlap(text: str, words: Iterable[str]) -> int:
    """Where the longest end of `text` starts that one of the words begins with."""
    start = len(text)
    for word in words:
        at = text.find(word[0], max(len(text) - len(word), 0))
        while at >= 0 and not word.startswith(text[at:]):
            at = text.find(word[0], at + 1)
        start = start if at < 0 else min(start, at)
    return start
