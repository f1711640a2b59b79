"""A checkpoint's settings, each checked as it is read."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn, TypeVar

from metalrt._types import constructor_shows

T = TypeVar("T")

MAX_LAYERS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`
# A config.json holds much that does not matter, so an unread key is no fault in itself. These would
# change the arithmetic, and so must have a value that leaves it alone unless the builder read them.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "output_gate_type": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "attn_output_gate": (True,),
    "model_file": (None,),  # mlx-lm would run the checkpoint's own code
}
# Likewise, but only in some families. Others' configs carry them, and transformers ignores them.
_OF_SOME = (
    *("clip_qkv", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
    *("logit_scale", "scale_emb", "scale_depth", "attention_chunk_size", "sliding_window"),
)


@constructor_shows()
class Settings:
    """The keys of a config.json. Each method reads one, or raises a ValueError that names it.

    A null counts as absent, and is listed in `nulls`. `names` has what the file calls a key,
    where that differs.
    """

    def __init__(
        self, path: Path, values: Mapping[str, object], names: Mapping[str, str] | None = None
    ) -> None:
        self.path, self.names = path, names or {}
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()
        self.read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def get(self, key: str, default: object = None) -> object:
        """The value, unchecked."""
        self.read.add(key)
        return self.values.get(key, default)

    def defaults(self, **values: object) -> "Settings":
        """These settings, with `values` for the keys that are absent."""
        filled = copy.copy(self)  # which shares the account of what was read
        filled.values = values | self.values
        return filled

    def refuse(self, key: str, rule: str) -> NoReturn:
        """Raises a ValueError that says what the key must do."""
        found = f"got {self.values[key]!r:.80}" if key in self else "but it is missing"
        raise ValueError(f"{self.path}: {self.names.get(key, key)} must {rule}, {found}")

    def size(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        """An integer. Without a default it must be present."""
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"be an integer in {least}..{most}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """A positive number. Without a default it must be present."""
        value = self.get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            self.refuse(key, "be a positive number")
        return float(value)

    def choice(self, key: str, default: T, *others: T) -> T:
        """One of the values given, and the first of them if the key is absent."""
        for allowed in (default, *others):
            if self.get(key, default) == allowed:
                return allowed
        self.refuse(key, "be " + " or ".join(map(repr, (default, *others))))

    def items(self, key: str, kind: type[T]) -> list[T]:
        """A list, where a lone value is a list of one, and an absent one is empty."""
        value = self.get(key, [])
        items = value if isinstance(value, list) else [value]
        typed = [item for item in items if isinstance(item, kind)]
        if len(typed) < len(items):
            self.refuse(key, f"hold values of type {kind.__name__}")
        return typed

    def section(self, key: str) -> "Settings":
        """A nested object, which is empty if the key is absent."""
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "be an object")
        return Settings(self.path, value, self.names)

    def check_family(self) -> None:
        """For a user's builder: refuses an unread setting that its family is likely to use."""
        unused = {"sliding_window"} if self.values.get("use_sliding_window") is False else set()
        for key in sorted((self.values.keys() & _OF_SOME) - self.read - unused):
            self.refuse(key, "be read by the builder, if only with config.get to ignore it")

    def check_unread(self) -> None:
        """Refuses a setting that would change the arithmetic, and that nothing has read."""
        for key in sorted(_NEUTRAL.keys() - self.read):
            self.choice(key, *_NEUTRAL[key])
        if "layer_types" not in self.read and {*self.items("layer_types", str)} - {FULL}:
            self.refuse("layer_types", f"be {FULL} for each layer")
