"""Speculative decoding of real text: distilgpt2 drafts, and gpt2 checks the drafts.

Each round goes through `dflash2_select`, `verify_rows` and `accept`, on torch's own tensors. Greedy
text is exactly gpt2's own, and sampled text follows gpt2's distribution.

This pair has no trained codebooks, so the selector gets zeros, and chooses by the logits alone. And
unlike a DFlash drafter, distilgpt2 gives one position at a time. It is half as deep as gpt2, so
this shows how the ops fit together, and not a speed-up.
"""

import argparse
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from metalrt import ops

CANDIDATES = 16


class Round(NamedTuple):
    tokens: list[int]  # the accepted drafts, then one of the target's own
    tried: int


class Decoder:
    """A model with the KV cache of one sequence."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = DynamicCache(config=model.config)
        # transformers has renamed this argument.
        renamed = "cache" in inspect.signature(model.forward).parameters
        self.options = {"cache" if renamed else "past_key_values": self.cache}

    def logits(self, tokens: torch.Tensor, count: int) -> torch.Tensor:
        """[1, count, vocabulary] after the last of `tokens`, of which the cache holds a prefix."""
        unseen = tokens[:, self.cache.get_seq_length() :]
        return self.model(unseen, logits_to_keep=count, **self.options).logits

    def rewind(self, length: int) -> None:
        if (extra := self.cache.get_seq_length() - length) > 0:
            self.cache.crop(-extra)


def propose(
    drafter: Decoder, tokens: torch.Tensor, temperature: float, uniforms: torch.Tensor
) -> ops.Draft:
    """Drafts a token for each uniform. Each call of the selector fills one position."""
    count, vocabulary = uniforms.shape[1], drafter.model.config.vocab_size
    hidden, codebook = uniforms.new_zeros(1, 2, 1), uniforms.new_zeros(vocabulary, 1)
    fields = (
        tokens.new_empty(1, count),
        tokens.new_empty(1, count, CANDIDATES),
        uniforms.new_empty(1, count, CANDIDATES),
        uniforms.new_empty(1, count),
    )
    for p in range(count):
        step = ops.dflash2_select(
            drafter.logits(tokens, 1).expand(1, 2, vocabulary),  # row 0, the anchor's, is unused
            hidden,
            codebook,
            codebook,
            tokens[:, -1],
            temperature=temperature,
            uniforms=uniforms[:, p : p + 1],
            candidates=CANDIDATES,
            out=tuple(field[:, p : p + 1] for field in fields),
        )
        tokens = torch.cat([tokens, step.tokens], dim=1)
    return ops.Draft(*fields)


@torch.no_grad()
def speculate(
    target_model: Any,
    draft_model: Any,
    prompt: list[int],
    length: int,
    *,
    drafts: int = 5,
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[Round]:
    """Generates `length` tokens, or fewer if the text ends."""
    target, drafter = Decoder(target_model), Decoder(draft_model)
    device, end = target_model.device, target_model.config.eos_token_id
    tokens = torch.tensor([prompt], dtype=torch.int32, device=device)
    generator = torch.Generator().manual_seed(seed)

    while (left := len(prompt) + length - tokens.shape[1]) > 0:
        count = min(drafts, left - 1)
        uniforms = torch.rand(1, 2 * count + 1, generator=generator).to(device)
        draft = propose(drafter, tokens, temperature, uniforms[:, :count])
        cost = (1 + 0.03 * np.arange(count + 2)).tolist()  # an engine would measure this
        rows = ops.verify_rows(draft.confidence, cost, slope=0.7)

        # transformers needs the row count on the host. Rows after it are never read.
        checked = int(rows[0])
        logits = target.logits(torch.cat([tokens, draft.tokens[:, : checked - 1]], dim=1), checked)
        logits = torch.nn.functional.pad(logits, (0, 0, 0, count + 1 - checked))
        verdict = ops.accept(
            logits, draft, temperature=temperature, uniforms=uniforms[:, count:], rows=rows
        )

        new = verdict.tokens[:, : int(verdict.keep[0])]
        tokens = torch.cat([tokens, new], dim=1)
        for decoder in (target, drafter):
            decoder.rewind(tokens.shape[1] - 1)
        emitted = new[0].tolist()
        if end in emitted:
            yield Round(emitted[: emitted.index(end) + 1], checked - 1)
            return
        yield Round(emitted, checked - 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--drafts", type=int, default=5, help="in a round, at most 63")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="openai-community/gpt2", help="hub name or folder")
    parser.add_argument("--draft", default="distilbert/distilgpt2", help="with the same tokens")
    parser.add_argument("--device", default="cpu", help="torch's: cpu, mps or cuda")
    args = parser.parse_args(argv)
    if args.tokens < 1 or not 0 <= args.drafts <= 63 or not args.temperature >= 0:
        parser.error("--tokens must be positive, --drafts 0 to 63, and --temperature at least 0")

    tokenizer = AutoTokenizer.from_pretrained(args.target)
    target, drafter = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device)
        for name in (args.target, args.draft)
    )
    if target.config.vocab_size != drafter.config.vocab_size:
        parser.error("--target and --draft must have the same vocabulary")
    prompt = tokenizer.encode(args.prompt) or [target.config.bos_token_id]
    room = min(model.config.max_position_embeddings for model in (target, drafter))
    if len(prompt) + args.tokens > room:
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens must fit in {room}")

    options = {"drafts": args.drafts, "temperature": args.temperature, "seed": args.seed}
    rounds = list(speculate(target, drafter, prompt, args.tokens, **options))
    text = prompt + [token for played in rounds for token in played.tokens]
    accepted = [len(played.tokens) - 1 for played in rounds]
    print(tokenizer.decode(text, skip_special_tokens=True))
    print(f"\naccepted drafts per round: {' '.join(map(str, accepted))}")
    print(
        f"{sum(accepted)} of {sum(played.tried for played in rounds)} drafts in {len(rounds)} "
        f"rounds, {np.mean(accepted):.2f} a round (codebooks of zeros: this pair has none trained)"
    )


if __name__ == "__main__":
    main()
