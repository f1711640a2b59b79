"""Drafters, which guess a block of the target's next tokens."""

from metalrt.models._drafters.dflash import load_drafter
from metalrt.models._drafters.lookup import LookupDrafter
from metalrt.models._drafters.mtp import open_head
from metalrt.models._drafters.protocol import Drafter
from metalrt.models._network import Network
from metalrt.models._source import Source

__all__ = ["Drafter", "LookupDrafter", "load_drafter", "open_drafter"]


def open_drafter(draft: Source | None, target: Network) -> Drafter | None:
    """The drafter that a `draft` argument names."""
    if draft is None:
        return None
    if draft == "mtp":
        return open_head(target)
    return LookupDrafter() if draft == "lookup" else load_drafter(draft, target)
