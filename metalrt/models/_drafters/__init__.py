"""Draft models, which guess a block of the target's next tokens in one pass."""

from metalrt.models._drafters.dflash import Drafter, load_drafter

__all__ = ["Drafter", "load_drafter"]
