"""`metalrt doctor`: the facts and checks that go into a bug report."""

import functools
import platform
import sys
import textwrap
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import metalrt
from metalrt import models
from metalrt._cases import Case, all_cases, measure
from metalrt._cli import shapes
from metalrt._cli.checks import LAYER_TOLERANCE, decoding_error, layer_errors, model_tolerance
from metalrt._cli.runs import random_tokens
from metalrt._device import Device, open_device
from metalrt.models._load import random_network

_TOKENS = 4


def system() -> str:
    macos = platform.mac_ver()[0]
    name = f"macOS {macos}" if macos else platform.system()
    versions = f"metalrt {metalrt.__version__}, NumPy {np.__version__}"
    return f"{versions}, Python {platform.python_version()} on {name}, {platform.machine()}"


def _open(kind: str | None) -> tuple[Device, bool]:
    """The device to check, and False if it only stands in for a Mac's GPU that did not open."""
    dev = metalrt.device(kind)
    if kind is None and dev.kind == "cpu":
        expected = "metal" if sys.platform == "darwin" else "cuda"
        try:
            metalrt.device(expected)
        except metalrt.NoDeviceError as error:
            print(f"{'FAILED' if expected == 'metal' else 'note'}: {error}")
            return dev, expected != "metal"
    return dev, True


def _kernels_of(dev: Device, run: Callable[[], object]) -> str:
    """The kernels that a call launches."""
    try:
        with dev.capture() as graph:
            run()
    except metalrt.MetalRTError:
        return "unknown"
    return ", ".join(dict.fromkeys(name for stage in graph._stage_names() for name in stage))


def _check_case(dev: Device, case: Case) -> tuple[float, str | None]:
    """The error, and what went wrong if anything did."""
    put = functools.partial(_place, dev)
    try:
        error = measure(case, put, np.array)
    except metalrt.CompileError as refusal:
        return np.inf, str(refusal)
    except (metalrt.MetalRTError, ValueError) as failure:
        error, fault = np.inf, str(failure)
    else:
        if error <= case.tolerance:
            return error, None
        fault = f"the error is {error:.2g}, over the limit of {case.tolerance:g}"
    return error, f"{fault}\nkernels: {_kernels_of(dev, lambda: case.run(put))}"


def _place(dev: Device, array: np.ndarray) -> metalrt.Buffer:
    """A copy of a dense array that keeps the order of its axes in memory, which picks kernels."""
    block = dev.array(array.ravel(order="K"))
    return block._strided(array.shape, array.strides, 0, array.dtype)


def _decoding(dev: Device) -> tuple[float, float]:
    """The error in a few decoded tokens of a tiny model, by the CPU's prefill, and its limit."""
    networks = [random_network(shapes.TINY, device=d) for d in (dev, open_device("cpu"))]
    ours, judge = (models.Model(n).decoder(context=32).sequence() for n in networks)
    tokens = list(ours.generate(random_tokens(networks[0], 20), max_tokens=_TOKENS, stop=()))
    tolerance = model_tolerance(networks[0])
    return decoding_error(ours, len(tokens), judge, tolerance), tolerance


def _layers(dev: Device) -> tuple[float, float]:
    """The error in a tiny model's layers, by the float64 reference, and its limit."""
    return max(layer_errors(random_network(shapes.TINY, device=dev))), LAYER_TOLERANCE


def _check_model(name: str, judge: str, measured: Callable[[], tuple[float, float]]) -> bool:
    try:
        error, limit = measured()
    except (metalrt.MetalRTError, ValueError) as failure:
        _report(name, "", [str(failure)])
        return False
    faults = [] if error <= limit else [f"the error is {error:.2g}, over the limit of {limit:.2g}"]
    _report(name, f"error {error:.1e} from {judge}", faults)
    return not faults


def _report(name: str, detail: str, faults: list[str]) -> None:
    print(f"{'FAILED' if faults else 'ok':<7}{name:<18}{detail}")
    for fault in faults:
        print(textwrap.indent(fault, " " * 9))
    sys.stdout.flush()


def doctor(device: str | None) -> bool:
    """Prints the report, and returns whether everything passed."""
    print(system())
    dev, passed = _open(device)
    print(f"device: {dev.kind}")
    for fact, value in dev._context.facts().items():
        print(f"  {fact}: {value}")

    by_op: dict[str, list[Case]] = defaultdict(list)
    for case in all_cases():
        by_op[case.op].append(case)
    for op, cases in by_op.items():
        errors, faults = zip(*(_check_case(dev, case) for case in cases), strict=True)
        # One refused kernel fails many cases, and its log need be shown only once.
        unique = {fault: case for fault, case in zip(faults, cases, strict=True) if fault}
        detail = f"{len(cases)} cases, worst error {max(errors):.1e}"
        _report(op, detail, [f"{case}: {fault}" for fault, case in unique.items()])
        passed &= not unique

    if dev.kind == "cpu":  # which cannot be its own judge
        passed &= _check_model("tiny layers", "the float64 reference", lambda: _layers(dev))
    judge = f"the CPU's prefill, in {_TOKENS} decoded tokens"
    passed &= _check_model("tiny model", judge, lambda: _decoding(dev))

    verdict = "every check passed" if passed else "SOME CHECKS FAILED"
    print(f"{len(dev._registry)} kernels built; {verdict}")
    return passed
