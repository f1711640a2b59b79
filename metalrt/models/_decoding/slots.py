"""The caches of a decoder, and how its sequences share them."""

import dataclasses

from metalrt._plan.layout import ceil_div
from metalrt.models._context import PAGE, Paged
from metalrt.models._drafters import Drafter
from metalrt.models._network import Network


@dataclasses.dataclass(eq=False)
class Slot:
    """One sequence's tokens and its share of the caches.

    Attributes:
        cached: How many of the tokens the caches have seen. A generated token is seen only by the
            round after it, and a prompt a chunk at a time.
        failure: What made the caches unreliable, if anything did.
    """

    index: int
    tokens: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0
    pages: list[int] = dataclasses.field(default_factory=list)
    failure: Exception | None = None


class Slots:
    """There are pages for every slot at its longest, so a sequence never lacks one.

    Attributes:
        table: int32 [slots, pages], the page table.
        hidden: [slots, D]. While a slot's tokens are all cached, the last one's residual stream.
    """

    def __init__(self, network: Network, drafter: Drafter | None, count: int, length: int) -> None:
        dev, each = network.device, ceil_div(length, PAGE)
        self.count, self.pages = count, count * each
        # These come first, so that sizes which cannot fit fail before the host lists their pages.
        self.arrays = {
            cache: dev.empty((self.pages, PAGE, *cache.shape), cache.dtype, storage="local")
            if isinstance(cache, Paged)
            else dev.zeros((count, *cache.shape), cache.dtype, storage="local")
            for cache in (*network.caches, *(drafter.caches if drafter else ()))
        }
        self.table = dev.zeros((count, each), "int32", storage="local")
        self.hidden = dev.zeros((count, network.width), storage="local")
        self.free = list(reversed(range(count)))
        self.free_pages = list(reversed(range(self.pages)))
        self._owners = [0] * self.pages

    def open(self) -> Slot:
        if not self.free:
            raise ValueError(
                f"all {self.count} of the decoder's sequences are open; close one, or make a "
                "decoder with more `sequences`"
            )
        return Slot(self.free.pop())

    def close(self, slot: Slot) -> None:
        self.forget(slot)
        self.free.append(slot.index)

    def forget(self, slot: Slot) -> None:
        """Gives up a slot's pages. Its tokens stay, and will be run again."""
        slot.cached = 0
        while slot.pages:
            page = slot.pages.pop()
            self._owners[page] -= 1
            if not self._owners[page]:
                self.free_pages.append(page)

    def reserve(self, slot: Slot, length: int) -> None:
        """Gives a slot pages for that many tokens."""
        if len(slot.pages) * PAGE >= length:
            return
        while len(slot.pages) * PAGE < length:
            slot.pages.append(self.free_pages.pop())
            self._owners[slot.pages[-1]] = 1
        self._publish(slot)

    def _publish(self, slot: Slot) -> None:
        row = self.table[slot.index]
        row.copy_from(slot.pages + [-1] * (len(row) - len(slot.pages)))

    def copy(self, parent: Slot, child: Slot) -> None:
        """Makes a new slot like another. They share the full pages, which neither writes again."""
        child.tokens, child.cached = list(parent.tokens), parent.cached
        full, partial = divmod(parent.cached, PAGE)
        child.pages = parent.pages[:full]
        for page in child.pages:
            self._owners[page] += 1
        self._publish(child)
        self.reserve(child, child.cached)
        self.hidden[child.index].copy_from(self.hidden[parent.index])
        for cache, array in self.arrays.items():
            if not isinstance(cache, Paged):
                array[child.index].copy_from(array[parent.index])
            elif partial:
                array[child.pages[full], :partial].copy_from(array[parent.pages[full], :partial])
