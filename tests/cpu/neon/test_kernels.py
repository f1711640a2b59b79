import re

import numpy as np
import pytest

from bridge.build import ROOT
from metalrt import ops
from metalrt._cases import all_cases, measure
from tests.cpu.neon import toolchain
from tests.cpu.neon.emulator import TARGET, Emulator
from tests.shaders.simulator.instantiations import planned

pytestmark = pytest.mark.linux


@pytest.mark.parametrize("case", list(all_cases()), ids=str)
def test_the_doctors_cases(put, case):
    assert measure(case, put, np.array) <= case.tolerance


def test_every_kernel_runs_in_its_neon_build(tmp_path):
    """qemu logs the address of all code that it runs, and the linker's map says whose that is."""
    log = tmp_path / "qemu.log"
    emulator = Emulator("-d", "in_asm", "-D", log)
    kinds = {frozenset(planned(case, TARGET)): case for case in all_cases()}
    with emulator.running_the_ops():
        for case in kinds.values():
            case.run(np.asarray)
        ops.topk(np.arange(40, dtype=np.float32)[::-1], 3)  # staged by the copy kernel
    emulator.close()
    assert emulator.instruction_set == "neon"

    addresses = re.findall(r"^0x([0-9a-f]+):", log.read_text(), re.MULTILINE)
    executed = np.array([int(address, 16) for address in addresses])
    sections = re.findall(
        r"^ *(\w+) +\w+ +(\w+) +\d+ +\S*kernels_[a-z]+_(\w+)\.cpp\.(\w+)\.o:\(\.text",
        toolchain.LINK_MAP.read_text(),
        re.MULTILINE,
    )
    builds = {
        (kernel, instructions)
        for start, size, kernel, instructions in sections
        if ((executed >= int(start, 16)) & (executed < int(start, 16) + int(size, 16))).any()
    }
    kernels = (ROOT / "bridge/cpu/kernels").glob("*/*.cpp")
    assert builds == {(source.stem, "neon") for source in kernels}
