"""The layers that architectures share. Each reads its own tensors as it is made.

A sublayer is called as `layer(x, ctx, residual)`, and gives residual + f(norm x). The products take
in the norm before them and the sum after them, so a whole block is five calls.
"""

from metalrt.models._checkpoints.architecture import Architecture, GGUFNames
from metalrt.models._checkpoints.settings import FULL, SLIDING, Settings
from metalrt.models._checkpoints.tensors import Tensor
from metalrt.models._checkpoints.weights import Weights
from metalrt.models._context import Context, Paged, State
from metalrt.models._layers.attention import Attention
from metalrt.models._layers.feed_forward import MLP, Experts
from metalrt.models._layers.linear import Linear, on
from metalrt.models._layers.rope import Rotation
from metalrt.models._layers.sizes import Sizes, layer_types, windows
from metalrt.models._layers.transformer import Block, Transformer

__all__ = [
    "FULL",
    "MLP",
    "SLIDING",
    "Architecture",
    "Attention",
    "Block",
    "Context",
    "Experts",
    "GGUFNames",
    "Linear",
    "Paged",
    "Rotation",
    "Settings",
    "Sizes",
    "State",
    "Tensor",
    "Transformer",
    "Weights",
    "layer_types",
    "on",
    "windows",
]
