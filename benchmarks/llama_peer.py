"""llama.cpp, through the C interface that llama-cpp-python builds for this machine."""

import ctypes
import weakref

import llama_cpp as llama
import numpy as np

_QUIET = llama.llama_log_callback(lambda *_: None)


class Llama:
    """Sequences that all have the same length."""

    def __init__(self, path, dev, sequences, context):
        llama.llama_log_set(_QUIET, ctypes.c_void_p())
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 0 if dev.kind == "cpu" else -1
        model = llama.llama_model_load_from_file(bytes(path), loading)
        assert model, f"llama.cpp could not load {path}"
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max = context * sequences, sequences
        if dev.kind == "cpu":
            options.n_threads = options.n_threads_batch = dev._registry.target.cores
            options.op_offload = options.offload_kqv = False
        self._context = llama.llama_init_from_model(model, options)
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(options.n_batch, 0, 1)
        self._sequences, self.length = sequences, 0
        weakref.finalize(self, llama.llama_model_free, model)
        weakref.finalize(self, llama.llama_free, self._context)

    def clear(self):
        llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        self.length = 0

    def feed(self, ids, all_logits=False):
        """Gives every sequence these tokens, and returns a view of the last row of logits."""
        batch = self._batch
        batch.n_tokens = len(ids) * self._sequences
        for row in range(batch.n_tokens):
            sequence, i = divmod(row, len(ids))
            batch.token[row], batch.pos[row] = ids[i], self.length + i
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
            batch.logits[row] = all_logits or i == len(ids) - 1
        assert llama.llama_decode(self._context, batch) == 0
        self.length += len(ids)
        logits = llama.llama_get_logits_ith(self._context, -1)
        return np.ctypeslib.as_array(logits, (self._vocabulary,))
