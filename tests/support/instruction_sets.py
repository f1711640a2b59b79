"""The CPU device's instruction sets that this processor has, found without asking metalrt."""

import platform
from pathlib import Path


def _sets():
    if platform.machine() in ("arm64", "aarch64"):
        return ("neon", "baseline")
    cpuinfo = Path("/proc/cpuinfo")
    flags = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    wide = flags >= {"avx512f", "avx512dq", "avx512bw", "avx512vl"}
    return ("avx512", "avx2", "baseline") if wide else ("avx2", "baseline")


SETS = _sets()
SIMD = SETS[0]  # the best, which "cpu" takes
CPU_LABELS = ("cpu", *(f"cpu-{name}" for name in SETS[1:]))
