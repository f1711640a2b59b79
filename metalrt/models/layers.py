"""What an architecture of your own is built from. docs/own-architecture.md shows how."""

from metalrt.models._check import check
from metalrt.models._layers import (
    MLP,
    Architecture,
    Attention,
    Block,
    Context,
    Experts,
    GGUFNames,
    Linear,
    Rotation,
    Settings,
    Sizes,
    State,
    Transformer,
    Weights,
)

__all__ = [
    "MLP",
    "Architecture",
    "Attention",
    "Block",
    "Context",
    "Experts",
    "GGUFNames",
    "Linear",
    "Rotation",
    "Settings",
    "Sizes",
    "State",
    "Transformer",
    "Weights",
    "check",
]
