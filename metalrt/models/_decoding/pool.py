"""The page pool and the prefix cache: who holds each page, and which tokens it has computed.

The cache is a radix tree with a page at each node, as in SGLang's RadixAttention. Recurrent states
and sliding windows cannot rewind, so a model that has them resumes only at a node's snapshots.

Only the tree is ground truth, and each change to it is one statement. All else here can be rebuilt
from the tree and the sequences' lists of pages, which `rebuild` does after an interruption.
"""

import dataclasses
import enum
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from metalrt.models._prefix import common_length


@dataclasses.dataclass(eq=False)
class Node:
    """A page, and the tokens in it. Only a full one has children."""

    parent: "Node | None"
    tokens: tuple[int, ...]
    page: int
    children: dict[tuple[int, ...], "Node"] = dataclasses.field(default_factory=dict)
    snapshots: dict[int, "Snapshot"] = dataclasses.field(default_factory=dict)  # by position


class Rank(enum.IntEnum):
    """What a snapshot is kept for."""

    OBSOLETE = enum.auto()  # nothing, as its chat has moved on
    SPARE = enum.auto()  # an edit of the last message
    USUAL = enum.auto()  # the next turn, or another branch
    QUESTION = enum.auto()  # the next question, however many tools are called first
    SYSTEM = enum.auto()  # a new chat


@dataclasses.dataclass(eq=False)
class Snapshot:
    """The states and windows after `position` tokens, in row `row` of the snapshots' arrays.

    Attributes:
        arrival: That of the run which took it, or last went on from it.
        prompt: The length of the prompt that a chat's next turn would share, or 0 in an answer.
        used: When it was last taken or renewed, in such events.
    """

    row: int
    position: int
    rank: Rank
    arrival: int
    prompt: int = 0
    used: int = 0


class Match(NamedTuple):
    """The longest prefix that need not be computed.

    Attributes:
        length, pages: Its tokens, and the pages that hold them.
        shared: How many tokens agree with some cached sequence, snapshots or not.
        snapshots: All those along the prefix. The last is at its end.
    """

    length: int
    pages: list[int]
    shared: int
    snapshots: list[Snapshot]


def _subtree(node: Node) -> Iterator[Node]:
    """Parents come before their children."""
    stack = [node]
    while stack:
        yield (node := stack.pop())
        stack += node.children.values()


class PagePool:
    """Hands out pages and snapshots, and evicts cached ones when they run out."""

    def __init__(self, pages: int, page_size: int, snapshots: int) -> None:
        self.size, self.page_size, self.snapshot_rows = pages, page_size, snapshots
        self._clock = itertools.count()
        self.clear()

    def clear(self) -> None:
        """Forgets all that is cached, and that any page is held."""
        self._root = Node(None, (), -1)
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached pages that nobody holds
        self.rebuild(())

    def take_over(self, old: "PagePool") -> None:
        """Takes a smaller pool's tree and order of eviction, for `rebuild`."""
        self._root, self._idle, self._clock = old._root, old._idle, old._clock

    def rebuild(self, held: Iterable[int]) -> None:
        """Derives the books from the tree, and from each sequence's pages."""
        self._holders = [0] * self.size
        for page in held:
            self._holders[page] += 1
        nodes = list(_subtree(self._root))[:0:-1]
        self._nodes = {node.page: node for node in nodes}
        idle = (page for page in (*self._idle, *self._nodes) if page in self._nodes)
        self._idle = OrderedDict.fromkeys(page for page in idle if not self._holders[page])
        unheld = (page for page in reversed(range(self.size)) if not self._holders[page])
        self._free = [page for page in unheld if page not in self._nodes]
        self._snapshots = {s.row: (node, at) for node in nodes for at, s in node.snapshots.items()}
        self._free_rows = [row for row in range(self.snapshot_rows) if row not in self._snapshots]

    @property
    def available(self) -> int:
        """How many pages `take` can give."""
        return len(self._free) + len(self._idle)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def take(self) -> int:
        if not self._free:
            self._drop(self._nodes[next(iter(self._idle))])
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: Sequence[int]) -> None:
        """The last page goes first, so that a prefix is evicted after what follows it."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._nodes:
                self._idle[page] = None
            else:
                self._free.append(page)

    def is_shared(self, page: int) -> bool:
        """Whether a holder must copy the page before writing to it."""
        return self._holders[page] > 1 or page in self._nodes

    def seize(self, page: int) -> None:
        """Takes a page out of the cache, if that alone makes it its holder's own."""
        if self._holders[page] == 1 and page in self._nodes:
            self._drop(self._nodes[page])

    def _drop(self, top: Node) -> None:
        assert top.parent is not None
        del top.parent.children[top.tokens]
        for node in _subtree(top):
            for snapshot in node.snapshots.values():
                del self._snapshots[snapshot.row]
                self._free_rows.append(snapshot.row)
            self._uncache(node.page)

    def _uncache(self, page: int) -> None:
        del self._nodes[page]
        if not self._holders[page]:
            del self._idle[page]
            self._free.append(page)

    def publish(self, tokens: Sequence[int], pages: Sequence[int], length: int) -> Node:
        """Caches the first `length` tokens of a sequence, and gives the node of the last."""
        size, count = self.page_size, -(-length // self.page_size)
        node, known = self._root, 0
        for index in reversed(range(count)):
            found = self._nodes.get(pages[index])
            if found and len(found.tokens) >= min(length - index * size, size):
                node, known = found, index + 1
                break
        for index, page in enumerate(pages[known:count], known):
            if page in self._nodes:  # with fewer of its tokens, by a fork that was truncated
                self._drop(self._nodes[page])
            key = tuple(tokens[index * size : min((index + 1) * size, length)])
            child = node.children.get(key)
            if child is None:
                child = node.children[key] = self._nodes[page] = Node(node, key, page)
            elif not self._holders[child.page]:
                # Otherwise the idle twin would be evicted, and take all that follows with it.
                twin, child.page = child.page, page
                self._uncache(twin)
                self._nodes[page] = child
            node = child
        return node

    def match(self, tokens: Sequence[int], limit: int, *, at_snapshot: bool) -> Match:
        """Looks for a prefix of at least a quarter of a page, and at most `limit` tokens."""
        size, node, start = self.page_size, self._root, 0
        path: list[int] = []
        found: list[tuple[Snapshot, int]] = []
        shared, last = 0, -1
        while True:
            key = tuple(tokens[start : min(start + size, limit)])
            head = () if start else key[: size // 4]  # the root has a child for every prompt
            for child in (c for c in node.children.values() if c.tokens[: len(head)] == head):
                end = start + (
                    len(key) if key == child.tokens else common_length(key, child.tokens)
                )
                found += [(s, child.page) for s in child.snapshots.values() if s.position <= end]
                if end > shared:
                    shared, last = end, child.page
            if len(key) < size or key not in node.children:
                break
            node, start = node.children[key], start + size
            path.append(node.page)
        found.sort(key=lambda pair: pair[0].position)
        length = shared
        if at_snapshot:
            length, last = (found[-1][0].position, found[-1][1]) if found else (0, -1)
        pages = [*path[: (length - 1) // size], last] if length else []
        return Match(length, pages, shared, [snapshot for snapshot, _ in found])

    def snapshots(self) -> list[Snapshot]:
        return [node.snapshots[position] for node, position in self._snapshots.values()]

    def _worth(self, snapshot: Snapshot) -> float:
        """The log of the tokens that it saves over the snapshot before, less a term for its age.

        By age alone, chats in turn would each evict the one that is needed next.
        """
        node, position = self._snapshots[snapshot.row]
        while node.parent and not (node.snapshots and min(node.snapshots) < position):
            node = node.parent
        before = max((at for at in node.snapshots if at < position), default=0)
        return math.log2(position - before) + 2 * snapshot.used / self.snapshot_rows

    def take_row(self, rank: Rank, arrival: int) -> int | None:
        """A row for a run's snapshot, or None if each is waiting for one, or has a better use.

        The obsolete are evicted first, then the spare, then other runs' by their worth.
        """
        if self._free_rows:
            return self._free_rows.pop()
        tiers = {s: (min(s.rank, Rank.USUAL), s.arrival == arrival) for s in self.snapshots()}
        lowest = min(tiers.values(), default=None)
        old = min((s for s in tiers if tiers[s] == lowest), key=self._worth, default=None)
        if old is None or rank < Rank.USUAL <= old.rank:
            return None
        del self._snapshots[old.row][0].snapshots[old.position], self._snapshots[old.row]
        return old.row

    def add_snapshot(self, node: Node, snapshot: Snapshot) -> None:
        if snapshot.position in node.snapshots:
            self._free_rows.append(snapshot.row)
        else:
            node.snapshots[snapshot.position], snapshot.used = snapshot, next(self._clock)
            self._snapshots[snapshot.row] = node, snapshot.position

    def renew(self, snapshot: Snapshot, rank: Rank, arrival: int) -> None:
        """Gives a snapshot a rank, and makes it the most recently used."""
        snapshot.rank, snapshot.arrival, snapshot.used = rank, arrival, next(self._clock)
