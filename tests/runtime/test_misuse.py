"""Threads, fork, Ctrl-C and exit."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from metalrt import ops
from tests.metal import standin
from tests.support.processes import environment, run_code
from tests.support.runtime import assert_gates, gating_inputs


@pytest.fixture
def hasty_threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("hasty_threads")
def test_threads_share_a_device(dev):
    def work(seed):
        rng = np.random.default_rng(seed)
        for turn in range(25):
            inputs = gating_inputs(rng, int(rng.choice([1, 3, 200])), 32)
            buffers = [dev.array(array[..., ::-1])[..., ::-1] for array in inputs]
            if turn % 3:
                results = ops.gdn_gating(*buffers)
            else:
                with dev.capture() as graph:
                    results = ops.gdn_gating(*buffers)
                graph.replay()
            assert_gates(results, inputs)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_after_fork_the_cpu_works_and_a_gpu_raises(dev):
    code = """
        import os, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        dev, scores = metalrt.device(), np.arange(2_000_000, dtype=np.float32).reshape(8, -1)
        expected = ops.topk(scores, 4)[1]
        x = dev.zeros(4)
        with dev.capture() as graph:
            x.copy_from(1)
        graph.replay()
        x.copy_from(2)
        if (child := os.fork()) == 0:
            assert (ops.topk(scores, 4)[1] == expected).all()
            uses = [x.numpy, lambda: dev.zeros(4), lambda: x[:2].copy_from(x[2:]), graph.replay]
            uses += [graph.profile, dev.flush, dev.synchronize, lambda: metalrt.Device(dev.kind)]
            for use in uses:
                try:
                    use()
                    assert dev.kind == "cpu"
                except metalrt.NoDeviceError as error:
                    assert dev.kind != "cpu" and "fork" in str(error)
            assert [found.kind for found in metalrt.devices()] == ["cpu"] or dev.kind == "cpu"
            del x, graph, uses, use
        else:
            assert os.waitpid(child, 0)[1] == 0
            assert (x.numpy() == 2).all()
    """
    run_code(code, environment(dev), timeout=120)


@pytest.mark.standin
@pytest.mark.parametrize("wait", ["dev.synchronize()", "x.numpy()", "while True: x.copy_from(1)"])
def test_ctrl_c_ends_a_wait_and_leaves_the_device_usable(wait):
    code = f"""
        import os, signal, threading
        from tests.metal import standin
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dev = metalrt.device()
        x = dev.zeros(4)
        x.copy_from(1)
        standin.play(stalled=True)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {wait}
        except KeyboardInterrupt:
            standin.play(stalled=False)
            print(x.numpy())
    """
    assert run_code(code, standin.environment(), timeout=120) == "[1. 1. 1. 1.]\n"


@pytest.mark.standin
def test_ctrl_c_ends_a_profile_and_later_work_comes_after_it():
    code = """
        import os, signal, threading
        from tests.metal import standin
        signal.signal(signal.SIGINT, signal.default_int_handler)
        dev = metalrt.device()
        x = dev.array([1, 2, 3])
        with dev.capture() as graph:
            x[1] = x[0]
            x[2] = x[1]
        standin.play(stalled=True)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            graph.profile()
        except KeyboardInterrupt:
            standin.play(stalled=False)
            x[1] = 9
            print(x.tolist())
    """
    assert run_code(code, standin.environment(), timeout=120) == "[1, 9, 1]\n"


def test_a_thread_that_outlives_the_main_one_compiles_and_profiles(gpu):
    code = """
        import threading
        dev = metalrt.device()
        x = dev.array(np.arange(8, dtype=np.int32))

        def work():
            threading.main_thread().join()
            with dev.capture() as graph:
                x[:4] = x[4:]
                x[4] = x[1]
            print(len(graph.profile()), x[4].item())

        threading.Thread(target=work).start()
    """
    assert run_code(code, environment(gpu), timeout=120) == "2 5\n"


def test_exit_with_work_pending(dev):
    code = """
        import threading
        dev = metalrt.device()
        x = dev.zeros((2, 10_000))
        with dev.capture() as graph:
            x[0].copy_from(x[1])

        def churn():
            while True:
                graph.replay()
                x.numpy()
                started.set()

        started = threading.Event()
        threading.Thread(target=churn, daemon=True).start()
        started.wait()
        for _ in range(100):
            x[1].copy_from(1)
        capsule = x.__dlpack__()
        x[1].copy_from(2)
        dev.capture().__enter__()
    """
    assert run_code(code, environment(dev), timeout=120) == ""
