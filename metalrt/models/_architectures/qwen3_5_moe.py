"""The experts that stand for the MLP in Qwen3.5's larger models and in Qwen3-Next."""

import dataclasses

from metalrt import Buffer, ops


@dataclasses.dataclass(frozen=True)
class Experts:
    """Each token takes its `k` likeliest experts, and one that all share, behind a sigmoid gate."""

    norm: Buffer
    eps: float
    router: ops.Weight
    gate: ops.Weight
    up: ops.Weight
    down: ops.Weight
    shared: tuple[ops.Weight, ops.Weight, ops.Weight, Buffer]
    k: int
    normalize: bool

    def __call__(self, x: Buffer) -> Buffer:
        return ops.moe(
            x,
            self.router,
            self.gate,
            self.up,
            self.down,
            k=self.k,
            normalize=self.normalize,
            shared=self.shared,
            norm=self.norm,
            eps=self.eps,
            residual=x,
        )
