"""A whole language model on metalrt's ops: one replay a token, queued one token ahead.

    python examples/decode_loop.py "Why is the sky blue?" --temperature 0.7

It runs SmolLM2-135M-Instruct, a small Llama, and needs the `models` extra to download and read it.
docs/decode-loops.md explains the loop.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16, which the checkpoint holds)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

import metalrt
from metalrt import Buffer, Device, models, ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Llama:
    """The weights, and the KV cache of one sequence."""

    def __init__(self, dev: Device, folder: Path, context: int) -> None:
        config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.dev, self.eps = dev, config["rms_norm_eps"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config["hidden_size"] // self.heads
        # On a discrete card, shared storage lies across the bus.
        self.storage = "private" if dev.kind == "cuda" else "shared"

        def vector(name: str) -> Buffer:
            return dev.array(tensors[f"model.{name}.weight"], storage=self.storage)

        def matrix(*names: str) -> ops.Weight:
            rows = np.concatenate([tensors[f"model.{name}.weight"] for name in names])
            return ops.Weight.from_array(rows, device=dev, quantize="Q8_0")

        def cache() -> Buffer:
            shape = (1, context, self.kv_heads, self.size)
            return dev.empty(shape, "float16", storage=self.storage)

        self.table, self.norm = matrix("embed_tokens"), vector("norm")
        self.layers = [
            {
                "norm": vector(f"layers.{i}.input_layernorm"),
                "qkv": matrix(*(f"layers.{i}.self_attn.{x}_proj" for x in "qkv")),
                "cache": (cache(), cache()),
                "out": matrix(f"layers.{i}.self_attn.o_proj"),
                "mlp_norm": vector(f"layers.{i}.post_attention_layernorm"),
                **{x: matrix(f"layers.{i}.mlp.{x}_proj") for x in ("gate", "up", "down")},
            }
            for i in range(config["num_hidden_layers"])
        ]
        frequencies = config["rope_theta"] ** -(np.arange(0, self.size, 2) / self.size)
        self.rope = ops.Rope(dev.array(frequencies, "float32", storage=self.storage))

    def logits(self, tokens: Buffer, position: Buffer) -> Buffer:
        """Adds tokens [1, T] to the cache from `position` on, and predicts the next."""
        count, k, v = tokens.shape[1], self.heads, self.heads + self.kv_heads
        x = self.dev.empty((1, count, self.table.shape[1]), storage=self.storage)
        ops.embedding(tokens, self.table, out=x)
        for layer in self.layers:
            heads = ops.linear(x, layer["qkv"], norm=layer["norm"], eps=self.eps)
            heads = heads.reshape(1, count, -1, self.size)
            qkv = heads[:, :, :k], heads[:, :, k:v], heads[:, :, v:]
            y = ops.attention(*qkv, *layer["cache"], position, rope=self.rope)
            x = ops.linear(y.reshape(1, count, -1), layer["out"], residual=x)
            matrices = layer["gate"], layer["up"], layer["down"]
            x = ops.mlp(x, *matrices, norm=layer["mlp_norm"], eps=self.eps, residual=x)
        return ops.linear(x[:, -1], self.table, norm=self.norm, eps=self.eps)


def generate(
    model: Llama, prompt: list[int], count: int, temperature: float = 0, seed: int = 0
) -> Iterator[int]:
    """Yields `count` tokens. The device works on each one's successor while the caller has it."""
    dev = model.dev
    position, seeds = dev.array([0], storage=model.storage), dev.array([seed])
    pair = dev.zeros((2, 1, 1), "int32")
    host = pair.numpy()  # taken now, since `numpy()` would wait for all the queued work

    def step(tokens: Buffer, out: Buffer) -> None:
        uniforms = ops.uniforms(seeds, position, 1)[:, 0]
        logits = model.logits(tokens, position)
        ops.sample(logits, temperature=temperature, uniforms=uniforms, out=out[0])

    # Two graphs take turns, so that a token is not overwritten before the host has read it.
    graphs = []
    for turn in (0, 1):
        with dev.capture() as graph:
            step(pair[turn], out=pair[1 - turn])
        graphs.append(graph)
    with dev.capture() as prefill:
        step(dev.array([prompt]), out=pair[0])

    ticket = prefill.replay()
    for n in range(count):
        position.copy_from(len(prompt) + n)
        ahead = graphs[n % 2].replay()
        ticket.wait()
        yield int(host[n % 2, 0, 0])
        ticket = ahead


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    tokenizer = models.load_tokenizer(folder)
    prompt = tokenizer.chat([{"role": "user", "content": options.prompt}])
    model = Llama(metalrt.device(), folder, context=len(prompt) + options.tokens)

    answer, start = [], time.perf_counter()
    for token in generate(model, prompt, options.tokens, options.temperature, options.seed):
        if token in tokenizer.stop_tokens:
            break
        answer.append(token)
    print(tokenizer.decode(answer))
    print(f"[{len(answer)} tokens in {time.perf_counter() - start:.2f} s]", file=sys.stderr)


if __name__ == "__main__":
    main()
