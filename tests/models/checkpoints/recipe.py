"""How a tiny model is made. Sizes that a loader could confuse all differ."""

import dataclasses
from collections.abc import Callable

COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "bos_token_id": None,
    "eos_token_id": 0,
}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 128}


def _nothing(*_):
    pass


@dataclasses.dataclass(frozen=True)
class Tiny:
    """The functions run in a child process, and import what they need themselves.

    Attributes:
        config: For transformers' `AutoConfig.for_model`.
        mlx: The bits and the group of "mlx-quantised". None leaves out that and "mlx".
        gguf: The converter's options for "f32.gguf". None leaves it out.
        adjust: `adjust(name, values)` may return other values for a random parameter.
        write: `write(model, folder)` adds to, or edits, the folders "plain" and "chat".
        source: The folder that is converted.
        convert: `convert(source, folder)` adds more conversions.
        quantised: Those of them that have a twin "exact-FORM".
    """

    config: dict
    mlx: tuple[int, int] | None = (4, 32)
    gguf: tuple[str, ...] | None = ()
    adjust: Callable = _nothing
    write: Callable = _nothing
    source: str = "chat"
    convert: Callable = _nothing
    quantised: tuple[str, ...] = ()
