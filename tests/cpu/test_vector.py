"""The vector headers' elementary functions and conversions, on each instruction set."""

import ctypes
import platform
import subprocess
import sys

import numpy as np
import pytest

from bridge.build import ROOT, library_units
from metalrt import _dtypes
from tests.support.instruction_sets import SETS

_SMALLEST = 2.0**-126
_SPECIAL = np.array([0, -0.0, 1, -1, 88.72, 88.73, -87.3, -87.4, np.inf, -np.inf, np.nan], "f")

# Each with its float64 twin, and its greatest error in units in the last place.
_FUNCTIONS = {
    "exp": (np.exp, 2),
    "log": (np.log, 4),
    "softplus": (lambda x: np.logaddexp(x, 0), 5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
}


@pytest.fixture(scope="module", params=SETS)
def probe(request, tmp_path_factory):
    """Calls a function of vector_probe.cpp, built with the flags that the kernels get."""
    units = library_units(sys.platform, platform.machine())
    flags = next(unit.flags for unit in units if f"-DMRT_ISA_{request.param.upper()}" in unit.flags)
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    command = ["cc", *flags, "-shared", "tests/cpu/vector_probe.cpp", "-o", path]
    subprocess.run(command, cwd=ROOT, check=True)
    library = ctypes.CDLL(str(path))

    def call(name, x, dtype=np.float32):
        result = np.empty(x.shape, dtype)
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (x, result))
        getattr(library, f"probe_{name}")(*pointers, ctypes.c_int64(x.size))
        return result

    with np.errstate(all="ignore"):
        yield call


def _samples(rng):
    anything = rng.integers(0, 2**32, 200_000, np.uint32).view(np.float32)
    return np.concatenate([anything, rng.uniform(-100, 100, 200_000).astype("f"), _SPECIAL])


def _ulps(result, exact):
    """Subnormal results may be flushed. Infinities and NaNs must match."""
    rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    flushed = (result == 0) & (abs(exact) < _SMALLEST * 1.001)
    return np.where(finite & ~flushed, abs(result - exact) / np.spacing(abs(rounded)), 0)


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_elementary_functions(probe, name, rng):
    function, limit = _FUNCTIONS[name]
    x = _samples(rng)
    assert _ulps(probe(name, x), function(x.astype(np.float64))).max() <= limit


def test_silu_loses_accuracy_only_where_it_is_tiny(probe, rng):
    x = _samples(rng)
    result, exact = probe("silu", x), x / (1 + np.exp(-x.astype(np.float64)))
    underflows = np.isfinite(x) & (x < -88)
    assert abs(result[underflows]).max() < 1e-36
    limit = 5 + 2 * np.clip(-np.nan_to_num(x), 0, 88)
    assert (_ulps(result, exact) <= limit)[~underflows].all()


def _assert_same_numbers(result, expected):
    """Equal bits, except that any NaN will do for another."""
    nan, bits = np.isnan(expected.astype(np.float32)), f"u{result.itemsize}"
    np.testing.assert_array_equal(np.isnan(result.astype(np.float32)), nan)
    np.testing.assert_array_equal(result.view(bits)[~nan], expected.view(bits)[~nan])


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_conversions_are_exact_and_round_ties_to_even(probe, name, rng):
    dtype = _dtypes.to_numpy(name)
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    _assert_same_numbers(probe(f"from_{name}", every), wide)

    ties = wide[:-1] / 2 + wide[1:] / 2
    near = [np.nextafter(ties, np.float32(way)) for way in (-np.inf, np.inf)]
    x = np.concatenate([wide, ties, *near, _samples(rng), np.float32([65519.996, 65520])])
    _assert_same_numbers(probe(f"to_{name}", x, dtype), x.astype(dtype))
