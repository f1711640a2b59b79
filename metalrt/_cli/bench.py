"""`metalrt bench`: a model's speed, how near the memory's limit it is, and where its time goes."""

import dataclasses
import statistics
from collections import defaultdict
from json import dumps

import numpy as np

import metalrt
from metalrt import Device, models, ops
from metalrt._cli import shapes
from metalrt._cli.doctor import system
from metalrt._cli.forms import Choice, time_choices
from metalrt._cli.runs import best_seconds, random_tokens, time_decode, time_prefill
from metalrt.models._context import BareCaches
from metalrt.models._load import load_network, random_network
from metalrt.models._network import Network

_RUNS = 3
_STREAMED = 256 << 20  # bytes; more than any cache holds
_PROFILED = 512  # tokens of a prompt at most, since a decoder takes it in chunks too


@dataclasses.dataclass
class _Kernel:
    name: str
    dispatches: int
    seconds: float


@dataclasses.dataclass
class _Phase:
    """`kernels` is one forward pass, with the slowest first."""

    tokens: int
    tokens_per_second: float
    runs: list[float]
    kernels: list[_Kernel]


@dataclasses.dataclass
class _Report:
    system: str
    device: dict[str, object]
    model: str
    weight_bytes: int
    bytes_per_token: int
    bandwidth: float
    share_of_bandwidth: float
    prefill: _Phase
    decode: _Phase
    choices: list[Choice]


def _bandwidth(dev: Device) -> float:
    """Bytes a second: the better of a plain copy, and of a product that only reads."""
    source, target = (dev.zeros(_STREAMED // 8, storage="local") for _ in range(2))
    row = np.ones(4096, np.float32)
    matrix = ops.Weight.from_array(
        np.broadcast_to(row, (_STREAMED // row.nbytes, 4096)), device=dev
    )
    x = dev.array(row, storage="local")
    with dev.capture() as copy:
        target.copy_from(source)
    with dev.capture() as product:
        ops.linear(x, matrix)
    return _STREAMED / min(best_seconds(copy), best_seconds(product))


def _profile(network: Network, position: int, count: int) -> list[_Kernel]:
    """The kernels that take `count` tokens to the next, each timed alone."""
    bare = BareCaches(network.device, network.caches, position + count)
    tokens, step = bare.ints([random_tokens(network, count)]), bare.at(position)
    if source := network.host_input:
        zeros = network.device.zeros((1, count, source.width), storage="local")
        step = dataclasses.replace(step, from_host=zeros)
    with network.device.capture() as graph:
        ops.sample(network.logits(network.forward(tokens, step)[:, -1]))
    graph.replay()
    times = defaultdict(list)
    for name, seconds in graph.profile():
        times[name].append(seconds)
    kernels = [_Kernel(name, len(each), sum(each)) for name, each in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel.seconds)


def _phases(network: Network, prefill: int, decode: int) -> tuple[_Phase, _Phase]:
    decoder = models.Model(network).decoder(context=prefill + decode + 2)
    reading, writing = [], []
    for run in range(_RUNS + 1):
        sequence = decoder.sequence()
        reading.append(1 / time_prefill(sequence, random_tokens(network, prefill, seed=run)))
        writing.append(1 / time_decode(sequence, decode if run else 1))
        sequence.close()
    del reading[0], writing[0]  # which compiled the kernels
    chunk = _profile(network, 0, min(prefill, _PROFILED))
    return (
        _Phase(prefill, statistics.median(reading), reading, chunk),
        _Phase(decode, statistics.median(writing), writing, _profile(network, prefill, 1)),
    )


def _print(report: _Report) -> None:
    print(report.system)
    print("device: {kind} ({name}), {architecture}".format_map(report.device))
    print(f"model: {report.model}, {report.weight_bytes / 1e9:.2f} GB")
    phases = {"prefill": report.prefill, "decode": report.decode}
    for name, phase in phases.items():
        spread = f"{min(phase.runs):.1f} to {max(phase.runs):.1f} in {_RUNS} runs"
        print(f"{name}: {phase.tokens} tokens, {phase.tokens_per_second:.1f} tokens/s ({spread})")
    print(
        f"memory: a token reads {report.bytes_per_token / 1e9:.2f} GB of weights, at "
        f"{report.share_of_bandwidth:.0%} of the {report.bandwidth / 1e9:.0f} GB/s measured"
    )
    for name, phase in phases.items():
        total = sum(kernel.seconds for kernel in phase.kernels)
        print(f"\n{name}, each kernel timed alone:\n  share        ms  dispatches  kernel")
        for kernel in phase.kernels:
            times = f"{kernel.seconds / total:7.1%} {kernel.seconds * 1e3:9.3f}"
            print(f"{times} {kernel.dispatches:11}  {kernel.name}")
    for choice in report.choices:
        print(f"\n{choice.case}:")
        for form in choice.forms:
            time = "FAILED" if form.seconds is None else f"{form.seconds * 1e3:.3f} ms"
            print(f"{time:>12}  {form.name}: {form.fault or ', '.join(form.kernels)}")


def bench(
    source: str | None,
    device: str | None,
    quantize: str | None,
    prefill: int,
    decode: int,
    json: bool,
) -> bool:
    dev = metalrt.device(device)
    if source is None:
        network = random_network(shapes.QWEN3_5_0_8B, device=dev, format=quantize or "Q4_0")
        name = f"Qwen3.5-0.8B's shape with random {quantize or 'Q4_0'} weights"
    else:
        network = load_network(source, device=dev, quantize=quantize).network
        name = f"{source} as {quantize}" if quantize else source
    reading, writing = _phases(network, prefill, decode)
    bandwidth = _bandwidth(dev)
    report = _Report(
        system(),
        {"kind": dev.kind, **dev._context.facts()},
        name,
        network.nbytes,
        network.token_bytes,
        bandwidth,
        network.token_bytes * writing.tokens_per_second / bandwidth,
        reading,
        writing,
        list(time_choices(dev)) if dev.kind == "metal" else [],
    )
    if json:
        print(dumps(dataclasses.asdict(report), indent=1))
    else:
        _print(report)
    return not any(form.fault for choice in report.choices for form in choice.forms)
