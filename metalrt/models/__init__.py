"""Whole language models: checkpoints, tokenizers, and decoding at one replay a token."""

from metalrt.models._constraint import Constraint
from metalrt.models._decoding.decoder import Decoder
from metalrt.models._decoding.sampling import Sampling
from metalrt.models._decoding.sequence import Sequence
from metalrt.models._model import Model, load
from metalrt.models._text import Tokenizer, load_tokenizer
from metalrt.models._text.answer import Answer

__all__ = [
    "Answer",
    "Constraint",
    "Decoder",
    "Model",
    "Sampling",
    "Sequence",
    "Tokenizer",
    "load",
    "load_tokenizer",
]
