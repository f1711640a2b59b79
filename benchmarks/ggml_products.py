"""ggml's products on the CPU, as llama.cpp runs them: repacked wherever it can repack."""

import ctypes
import itertools
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np


class _Memory(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


class Products:
    """`run` multiplies x by each of some copies of a GGUF matrix."""

    def __init__(self, blocks, type, x, copies, threads):
        import gguf
        import llama_cpp

        folder = Path(llama_cpp.__file__).with_name("lib")
        self._library = ctypes.CDLL(str(min(folder.glob("libggml-cpu.*"))))
        self._owned, self._shape = [], (len(x), len(blocks))
        call, (rows, width) = self._call, x.shape
        self._backend = self._own("backend_free", call("backend_cpu_init"))
        call("backend_cpu_set_n_threads", self._backend, threads)
        device, plain = call("backend_get_device", self._backend), call("backend_cpu_buffer_type")

        for kind in (*self._repacking(device), plain):
            weights, others = self._context(), self._context()
            code = int(gguf.GGMLQuantizationType[type])
            matrices = [
                call("new_tensor_2d", weights, code, width, len(blocks)) for _ in range(copies)
            ]
            self._allocate(weights, kind)
            inputs = call("new_tensor_2d", others, 0, width, rows)
            self._results = [call("mul_mat", others, matrix, inputs) for matrix in matrices]
            if call("backend_dev_supports_op", device, self._results[0]):
                break
        self._graph = call("new_graph", others)
        for result in self._results:
            call("build_forward_expand", self._graph, result)
        self._allocate(others, plain)
        for tensor, data in [(inputs, x), *((matrix, blocks) for matrix in matrices)]:
            call("backend_tensor_set", tensor, data.ctypes.data, 0, data.nbytes)

    def run(self):
        self._call("backend_graph_compute", self._backend, self._graph)

    def result(self):
        y = np.empty(self._shape, np.float32)
        self._call("backend_tensor_get", self._results[-1], y.ctypes.data, 0, y.nbytes)
        return y

    def __del__(self):
        for release, handle in reversed(getattr(self, "_owned", [])):
            self._call(release, handle)

    def _call(self, name, *arguments):
        function = getattr(self._library, f"ggml_{name}")
        function.restype = c_bool if name.endswith("supports_op") else c_void_p
        return function(*(c_int64(a) if isinstance(a, int) else a for a in arguments))

    def _own(self, release, handle):
        self._owned.append((release, handle))
        return handle

    def _context(self):
        return self._own("free", self._call("init", _Memory(4 << 20, None, True)))

    def _allocate(self, context, kind):
        buffer = self._call("backend_alloc_ctx_tensors_from_buft", context, kind)
        self._own("backend_buffer_free", buffer)

    def _repacking(self, device):
        registry = self._call("backend_dev_backend_reg", device)
        address = self._call(
            "backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        kinds = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
        return itertools.takewhile(bool, kinds)
