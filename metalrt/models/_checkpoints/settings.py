"""A checkpoint's settings, each checked as it is read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

T = TypeVar("T")


class Settings:
    """A null counts as absent. `names` has what the file calls a key, where that differs."""

    def __init__(
        self, path: Path, values: Mapping[str, object], names: Mapping[str, str] | None = None
    ) -> None:
        self.path, self.names = path, names or {}
        self.values = {key: value for key, value in values.items() if value is not None}

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def refuse(self, key: str, rule: str) -> NoReturn:
        found = f"got {self.values[key]!r:.80}" if key in self else "but it is missing"
        raise ValueError(f"{self.path}: {self.names.get(key, key)} must {rule}, {found}")

    def size(self, key: str, default: int | None = None, *, most: int = 2**31 - 1) -> int:
        value = self.values.get(key, default)
        if type(value) is not int or not 1 <= value <= most:
            self.refuse(key, f"be an integer in 1..{most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values.get(key, default)
        if not isinstance(value, int | float) or not math.ulp(0) <= value < 1e30:
            self.refuse(key, "be a positive number")
        return float(value)

    def choice(self, key: str, default: T, *others: T) -> T:
        """One of the values given, and the first of them if the key is absent."""
        for allowed in (default, *others):
            if self.values.get(key, default) == allowed:
                return allowed
        self.refuse(key, "be " + " or ".join(map(repr, (default, *others))))

    def items(self, key: str, kind: type[T]) -> list[T]:
        """A list, where a lone value is a list of one, and an absent one is empty."""
        value = self.values.get(key, [])
        items = value if isinstance(value, list) else [value]
        typed = [item for item in items if isinstance(item, kind)]
        if len(typed) < len(items):
            self.refuse(key, f"hold values of type {kind.__name__}")
        return typed

    def section(self, key: str) -> "Settings":
        value = self.values.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "be an object")
        return Settings(self.path, value, self.names)
