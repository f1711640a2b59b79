"""The schedules that Metal gets, compiled for 128 registers a thread, which is what Apple's have.

NVIDIA's register allocator stands in for Apple's, and its matrix instructions for Metal's.
"""

import itertools
import re

import pytest

from metalrt._cases import all_cases
from metalrt._plan.plan import Target
from metalrt._shading.cuda import nvrtc
from metalrt._shading.cuda.source import cuda_source
from metalrt._shading.kernels import metal_source
from tests.ops.test_registers import HELD, calls, floats_held
from tests.shaders.simulator.instantiations import planned
from tests.support.plans import plan_of

pytestmark = pytest.mark.linux

METAL, HOPPER = Target("metal", 10, True), Target("cuda", 132, True)
# A few values that are set aside once cost little. A tile that does not fit is far more.
MOST_SPILLED = 128  # bytes a thread


def spilled(kernel):
    # A multiprocessor has 65,536 registers, which leaves 128 for each of 512 threads.
    source = cuda_source(metal_source(kernel, "cuda"))
    source, found = re.subn(r"__launch_bounds__\([^)]*\)", "__launch_bounds__(512)", source)
    assert found
    log = nvrtc.compile_program(source, "sm_90", "--ptxas-options=-v").log
    return max(map(int, re.findall(r"(\d+) bytes stack frame", log)))


def heaviest(target, name):
    shapes = itertools.product((128, 256), ["bfloat16"], (1, 32), (2, 512))
    made = itertools.chain(*itertools.starmap(calls, shapes))
    plans = (plan_of(target, op, *args, **options) for op, args, options in made)
    kernels = {step.kernel for plan in plans for step in plan.dispatches}
    return max(sorted(kernel for kernel in kernels if kernel.name == name), key=floats_held)


def test_the_products_fit():
    kernels = sorted({kernel for case in all_cases("linear") for kernel in planned(case, METAL)})
    assert kernels
    assert {str(k): size for k in kernels if (size := spilled(k)) > MOST_SPILLED} == {}


# The heaviest form of the indexer packs Metal's own matrix operands, which NVRTC does not have.
@pytest.mark.parametrize("name", sorted(HELD.keys() - {"indexer_scores"}))
def test_the_heaviest_form_of_each_other_kernel_fits(name):
    assert spilled(heaviest(METAL, name)) <= MOST_SPILLED


def test_a_schedule_for_255_registers_does_not_fit():
    assert spilled(heaviest(HOPPER, "attention_tiles")) > MOST_SPILLED
