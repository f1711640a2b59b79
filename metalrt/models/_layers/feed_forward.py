"""The gated MLP, and the mixture of experts that stands for it in larger models."""

from collections.abc import Sequence
from typing import Literal

from metalrt import Buffer, ops
from metalrt.models._checkpoints.settings import Settings
from metalrt.models._checkpoints.weights import Weights
from metalrt.models._context import Context
from metalrt.models._layers.attention import in_turn
from metalrt.models._layers.linear import on
from metalrt.models._layers.sizes import Sizes

_NAMES = ("gate_proj", "up_proj", "down_proj")


class MLP:
    """down(activation(gate x) · up x), with `width` rows in gate and up.

    Args:
        norm: The gain of the norm before it.
        names: The modules of gate, up and down.
    """

    caches = ()

    def __init__(
        self,
        sizes: Sizes,
        weights: Weights,
        width: int,
        norm: Buffer | None,
        *,
        names: Sequence[str] = _NAMES,
        activation: Literal["silu", "gelu_tanh"] = "silu",
    ) -> None:
        self.norm, self.eps, self.activation = norm, sizes.eps, activation
        self.gate, self.up = (weights.matrix(sizes.hidden, **{x: width}) for x in names[:2])
        self.down = weights.matrix(width, **{names[2]: sizes.hidden})

    def __call__(self, x: Buffer, ctx: Context, residual: Buffer | None = None) -> Buffer:
        mlp, matrices = on(x, ops.mlp), (self.gate, self.up, self.down)
        return mlp(
            x,
            *matrices,
            activation=self.activation,
            residual=residual,
            norm=self.norm,
            eps=self.eps,
        )


class Experts:
    """Each token takes its likeliest experts, by the router `gate` and the stacks in `experts`.

    Args:
        norm: The gain of the norm before it.
        normalize: Whether the weights of the chosen experts are made to sum to 1.
        shared: Whether every token also takes `shared_expert`, behind a sigmoid gate.
    """

    caches = ()

    def __init__(
        self,
        config: Settings,
        sizes: Sizes,
        weights: Weights,
        norm: Buffer | None,
        *,
        normalize: bool = True,
        shared: bool = False,
    ) -> None:
        self.norm, self.eps, self.normalize = norm, sizes.eps, normalize
        count = config.size("num_local_experts" if "num_local_experts" in config else "num_experts")
        width = config.size("moe_intermediate_size")
        self.k = config.size("num_experts_per_tok", most=count)
        self.router = router(weights, "gate", count, sizes.hidden)
        self.stacks = stacks(weights / "experts", count, self.k, width, sizes.hidden)
        self.shared = None
        if shared:
            width = config.size("shared_expert_intermediate_size")
            mlp = MLP(sizes, weights / "shared_expert", width, None)
            gate = weights.array("shared_expert_gate.weight", 1, sizes.hidden).reshape(-1)
            self.shared = mlp.gate, mlp.up, mlp.down, gate

    def __call__(self, x: Buffer, ctx: Context, residual: Buffer | None = None) -> Buffer:
        return on(x, ops.moe)(
            x,
            self.router,
            *self.stacks,
            k=self.k,
            normalize=self.normalize,
            shared=self.shared,
            norm=self.norm,
            eps=self.eps,
            residual=residual,
        )


def router(weights: Weights, module: str, count: int, hidden: int) -> ops.Weight:
    """It is never rounded, since its errors would swap experts."""
    return weights.pack(weights.tensor(f"{module}.weight", count, hidden), rounding="none")


def stacks(
    weights: Weights, count: int, chosen: int, width: int, hidden: int
) -> tuple[ops.Weight, ops.Weight, ops.Weight]:
    """The gate, up and down of `count` experts, whether stacked, fused or stored one by one."""
    halves = in_turn({"gate_proj": width, "up_proj": width})
    weights.split("gate_up_proj", (count, 2 * width, hidden), **halves)
    shapes = (width, hidden), (width, hidden), (hidden, width)
    gate, up, down = (
        weights.pack(weights.tensor(f"{name}.weight", count, *shape), share=chosen / count)
        for name, shape in zip(_NAMES, shapes, strict=True)
    )
    return gate, up, down
