"""The CPU's thread pool and workspace."""

import os
import subprocess
import textwrap
import threading
import time

import pytest

import metalrt
from bridge.build import ROOT
from metalrt import ops
from metalrt.ops._gdn.inputs import Heads, rule_inputs
from tests.support.processes import run_code

pytestmark = pytest.mark.linux

# For a child process: `step()` is worth sharing, and `workers()` lists the threads that it started.
_STEP = """
import os, time
def make_step():
    dev = metalrt.Device("cpu")
    q, g = dev.array(np.full((1, 1, 16, 128), 0.05, "f")), dev.array(np.full((1, 1, 16), 0.5, "f"))
    return lambda: np.array(ops.gated_delta_rule(q, q, q, g, g, dev.zeros((1, 16, 128, 128), "f")))
others = set(os.listdir("/proc/self/task"))
def workers():
    return set(os.listdir("/proc/self/task")) - others
"""


def _run(code, threads=""):
    environment = {**os.environ, "METALRT_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
    run_code(_STEP + textwrap.dedent(code), environment, timeout=120)


def test_workers_start_when_first_needed_and_let_the_process_exit():
    code = """
    step = make_step()
    ops.gdn_gating(*[np.ones(32, "f")] * 4)
    assert not workers()
    step()
    assert len(workers()) == 4
    """
    _run(code, threads=5)


def test_the_pool_keeps_to_the_affinity_mask():
    code = """
    allowed = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, allowed[:1])
    make_step()()
    assert not workers()

    os.sched_setaffinity(0, allowed[:2])
    make_step()()
    assert len(workers()) <= 1
    assert all(os.sched_getaffinity(int(worker)) == set(allowed[:2]) for worker in workers())
    """
    _run(code)


def test_openmp_binding_the_first_thread_leaves_the_pool_its_cores():
    code = """
    import ctypes
    allowed, before = os.sched_getaffinity(0), metalrt.Device("cpu")._registry.target.cores
    os.environ["OMP_PROC_BIND"] = "true"
    ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)  # as importing PyTorch does
    assert len(os.sched_getaffinity(0)) == 1
    assert metalrt.Device("cpu")._registry.target.cores == before
    make_step()()
    assert workers() or before == 1
    assert all(os.sched_getaffinity(int(worker)) == allowed for worker in workers())
    """
    _run(code)


def test_the_least_limit_of_the_control_groups_counts(tmp_path):
    files = {
        "proc/self/cgroup": "1:name=other:/x\n0::/pod/box\n",
        "sys/fs/cgroup/memory.max": "3000000\n",
        "sys/fs/cgroup/memory.current": "2900000\n",
        "sys/fs/cgroup/memory.stat": "anon 2400000\ninactive_file 300000\nactive_file 200000\n",
        "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
        "sys/fs/cgroup/pod/memory.max": "max\n",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
        "sys/fs/cgroup/pod/box/memory.max": "2000000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    sources = ["tests/cpu/machine_facts.c", "bridge/cpu/machine.c"]
    build = ["gcc", "-Ibridge", "-Wl,--wrap=fopen", *sources, "-o", tmp_path / "facts"]
    subprocess.run(build, cwd=ROOT, check=True)
    for kilobytes, available in ((1000, 600000), (100, 102400)):
        (tmp_path / "proc/meminfo").write_text(f"MemFree: 1 kB\nMemAvailable:   {kilobytes} kB\n")
        facts = subprocess.check_output([tmp_path / "facts"], cwd=tmp_path, env={}, text=True)
        assert facts == f"1 2000000 {available}"


def test_idle_workers_sleep():
    code = """
    def states():
        stats = [open(f"/proc/self/task/{worker}/stat").read() for worker in workers()]
        return [stat.rpartition(")")[2].split()[0] for stat in stats]
    def runs():
        return [open(f"/proc/self/task/{worker}/status").read().split("voluntary_ctxt", 1)[1]
                for worker in sorted(workers())]

    make_step()()
    while states() != ["S"] * 3:
        time.sleep(0.01)
    time.sleep(0.05)
    before = runs()
    time.sleep(0.2)
    assert runs() == before and states() == ["S"] * 3
    """
    _run(code, threads=4)


def test_a_child_forked_in_the_middle_of_a_job_gets_workers_of_its_own():
    code = """
    import threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    step, done = make_step(), threading.Event()
    expected = step()
    dev = metalrt.Device("cpu")
    q, g = dev.zeros((1, 512, 16, 128), "f"), dev.zeros((1, 512, 16), "f")
    state = dev.zeros((1, 16, 128, 128), "f")
    def keep_busy():
        while not done.is_set():
            ops.gated_delta_rule(q, q, q, g, g, state)
    busy = threading.Thread(target=keep_busy)
    busy.start()
    try:
        for _ in range(5):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                same = np.array_equal(step(), expected)
                os._exit(0 if same and len(os.listdir("/proc/self/task")) == 3 else 1)
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
    """
    _run(code, threads=3)


def test_a_workspace_that_cannot_be_had_changes_no_state():
    code = """
    import resource
    q, g = np.ones((1, 1, 1, 256), "f"), np.ones((1, 1, 1), "f")
    v, state = np.ones((1, 1, 1, 65536), "f"), np.ones((1, 1, 256, 65536), "f")
    o = np.zeros_like(v)
    make_step()()
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), limits[1]))
    try:
        ops.gated_delta_rule(q, q, v, g, g, state, out=o)
    except metalrt.AllocationError as error:
        assert "workspace" in str(error)
    else:
        raise AssertionError("no error")
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (state == 1).all() and not o.any()
    ops.gated_delta_rule(q, q, v, g, g, state, out=o)
    assert o.all()
    """
    _run(code, threads=1)


def test_spare_memory_gives_way_and_a_large_workspace_is_not_kept():
    code = """
    import resource
    dev = metalrt.device("cpu")
    q, g = np.ones((1, 1, 1, 256), "f"), np.ones((1, 1, 1), "f")
    v, state = np.ones((1, 1, 1, 65536), "f"), np.ones((1, 1, 256, 65536), "f")
    ops.gated_delta_rule(q, q, v, g, g, state)
    assert dev.counters.live_bytes < 1 << 20
    rows = np.broadcast_to(g[0], (1 << 24, 1))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    for call in (
        lambda: ops.gated_delta_rule(q, q, v, g, g, state),
        lambda: ops.gdn_gating(rows, rows, g[0, 0], g[0, 0]),
        lambda: dev.empty(100 << 20, "uint8"),
    ):
        dev.empty(200 << 20, "uint8")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (16 << 20), limits[1]))
        call()
        resource.setrlimit(resource.RLIMIT_AS, limits)
    """
    _run(code, threads=1)


def test_a_thread_gives_its_workspace_back(rng):
    dev = metalrt.Device("cpu")
    before, during = dev.counters.live_bytes, []

    def work():
        ops.gated_delta_rule(*rule_inputs(rng, (1, 2), Heads(1, 2, 16, 16)))
        during.append(dev.counters.live_bytes)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert during[0] > before
    deadline = time.monotonic() + 30  # join returns a little before the system's thread ends
    while dev.counters.live_bytes > before and time.monotonic() < deadline:
        time.sleep(0.001)
    assert dev.counters.live_bytes <= before


@pytest.mark.parametrize(
    ("name", "value"),
    [("METALRT_ISA", "sse9"), *(("METALRT_NUM_THREADS", x) for x in ("0", "257", "two", "2x"))],
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*got '{value}'"):
        metalrt.Device("cpu")


def test_the_pool_is_clean_under_thread_sanitizer(tmp_path):
    program = tmp_path / "stress"
    sources = [
        "tests/cpu/pool_stress.c",
        *(f"bridge/cpu/{x}.c" for x in ("pool", "workspace", "machine")),
    ]
    flags = ["-O1", "-g", "-Wall", "-Werror", "-fsanitize=thread", "-pthread", "-Ibridge"]
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    build = ["gcc", *flags, *sources, "-o", program]
    subprocess.run(build, cwd=ROOT, env=environment, check=True)
    options = {"env": environment, "capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run([program], **options)
    # gcc's sanitizer cannot start in an address space that is as random as some kernels make it.
    if "unexpected memory mapping" in done.stderr:
        done = subprocess.run(["setarch", "--addr-no-randomize", program], **options)
    assert (done.returncode, done.stderr) == (0, "")
