"""`metalrt demo`: whole tokens through a model of Qwen3.5-0.8B's shape, with random weights."""

import metalrt
from metalrt import models
from metalrt._cli import shapes
from metalrt._cli.checks import LAYER_TOLERANCE, decoding_error, layer_errors, model_tolerance
from metalrt._cli.runs import random_tokens, time_decode, time_prefill
from metalrt.models._load import random_network


def _check(what: str, judge: str, error: float, tolerance: float) -> bool:
    if error <= tolerance:
        print(f"check: {what} matches {judge} (error {error:.1e})", flush=True)
    else:
        print(f"check: FAILED, {what} is {error:.1e} from {judge}; run `metalrt doctor`")
    return error <= tolerance


def _report(phase: str, tokens: int, seconds: float) -> None:
    rate = f"{seconds * 1e3:.3g} ms per token, {1 / seconds:.0f} tokens/s"
    print(f"{phase}: {tokens} tokens, {rate}", flush=True)


def demo(device: str | None, layers: int, prefill: int, decode: int) -> bool:
    """Prints the results, and returns whether every check passed."""
    dev = metalrt.device(device)
    detail = "instruction set" if dev.kind == "cpu" else "architecture"
    print(f"device: {dev.kind} ({dev.name})\n{detail}: {dev.architecture}", flush=True)
    network = random_network({**shapes.QWEN3_5_0_8B, "num_hidden_layers": layers}, device=dev)
    size = f"{network.nbytes / 1e9:.2f} GB of random 4-bit weights"
    print(f"model: Qwen3.5-0.8B's shape, {layers} layers, {size}", flush=True)
    for what, error in zip(("prefill", "decode"), layer_errors(network), strict=True):
        what += " in each kind of layer"
        if not _check(what, "the float64 reference", error, LAYER_TOLERANCE):
            return False

    # The judge has a decoder of its own, so that neither finds the other's work in a prefix cache.
    model, prompt = models.Model(network), random_tokens(network, prefill)
    sequence, judge = (model.decoder(context=prefill + decode + 3).sequence() for _ in range(2))
    judge.feed(prompt)  # first, so that the timed prefill compiles nothing
    _report("prefill", prefill, time_prefill(sequence, prompt))
    _report("decode", decode, time_decode(sequence, decode))
    tolerance = model_tolerance(network)
    error = decoding_error(sequence, decode + 1, judge, tolerance)
    if not _check("the whole model's decoding", "a prefill of the same tokens", error, tolerance):
        return False
    print('For real text: metalrt generate "Why is the sky blue?"')
    return True
