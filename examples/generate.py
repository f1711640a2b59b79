"""Streams text from a Qwen3.5, Qwen3-Next or DeepSeek-V4 model whose layers run on metalrt.

    python examples/generate.py Qwen/Qwen3.5-0.8B "The capital of France is"

Needs the `transformers` extra, and on an NVIDIA GPU the `cuda` extra too.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase, TextStreamer

from metalrt.integrations.transformers import patch


class TimedStreamer(TextStreamer):
    """Prints the new text, and notes when the prompt and each new token arrive."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def best_device() -> str:
    if torch.backends.mps.is_available():
        return "mps"
    return "cuda" if torch.cuda.is_available() else "cpu"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--device", default=best_device(), help="cpu, cuda or mps")
    parser.add_argument(
        "--dtype", default="auto", choices=("auto", "float32", "float16", "bfloat16")
    )
    parser.add_argument("--chat", action="store_true", help="apply the model's chat template")
    parser.add_argument("--stock", action="store_true", help="leave the model unpatched")
    options = parser.parse_args()
    if options.tokens < 1 or not options.prompt:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    return options


def main() -> None:
    options = parse_arguments()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
        if not options.stock:
            patch(model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot run {options.model}: {error}")
    model.to(options.device)

    if options.chat:
        turn = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    streamer = TimedStreamer(tokenizer)
    model.generate(
        **inputs.to(options.device),
        max_new_tokens=options.tokens,
        do_sample=False,
        streamer=streamer,
    )

    start, first, *rest = streamer.times
    report = f"prompt: {inputs['input_ids'].shape[1]} tokens in {first - start:.2f} s"
    if rest:
        report += f"; then {len(rest)} tokens at {len(rest) / (rest[-1] - first):.1f} tokens/s"
    print(f"[{options.device}, {model.dtype}] {report}", file=sys.stderr)


if __name__ == "__main__":
    main()
