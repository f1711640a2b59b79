"""Compiles kernels for a device when they are first needed, and keeps them."""

import contextlib
import os
import time
from collections.abc import Sequence

from metalrt._core.context import Context
from metalrt._core.pipeline import Pipeline
from metalrt._errors import CompileError
from metalrt._plan.plan import Target
from metalrt._shading.kernels import Kernel, metal_source
from metalrt._types import constructor_shows

# For a GPU that does not report its cores. Apple's have 7 to 80, and spare groups do little harm.
_ASSUMED_CORES = 32
_MOST_COMPILERS = 8  # at once, for the memory that each takes


@constructor_shows()
class Library:
    """Your own shader source, from `Device.compile`."""

    def __init__(self, context: Context, source: str) -> None:
        self._context = context
        self._source = source
        self._code: bytes | None = None
        self._pipelines: dict[str, Pipeline] = {}

    def pipeline(self, name: str) -> Pipeline:
        """The kernel of that name. Raises CompileError, with the compiler's log, if refused."""
        if name not in self._pipelines:
            self._pipelines[name] = self._build(name, name)
        return self._pipelines[name]

    def _build(self, entry: str, name: str) -> Pipeline:
        if self._code is None and self._context.kind == "cuda":
            from metalrt._shading.cuda.nvrtc import compile_cubin

            self._code = compile_cubin(self._source, self._context.facts()["architecture"])
        return Pipeline(self._context, self._code or self._source.encode(), entry, name)


class Registry:
    """The built-in kernels. Each is a library of its own, so one refusal spares the rest.

    Attributes:
        seconds: How long `pipelines` has waited for compilers, for timings to leave out.
        wanted: How many kernels it will hold when those that are compiling now are done.
    """

    def __init__(self, context: Context) -> None:
        facts = context.facts()
        cores = facts["cores"] or _ASSUMED_CORES
        self.target = Target(context.kind, cores, facts["has_matrix"])
        self._context = context
        self._pipelines: dict[Kernel, Pipeline] = {}
        self.seconds = 0.0
        self.wanted = 0

    def __len__(self) -> int:
        return len(self._pipelines)

    def pipelines(self, kernels: Sequence[Kernel]) -> list[Pipeline]:
        """Compiles the new ones side by side. The compilers run without the GIL."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._pipelines]
        if missing and not self.target.is_cpu:
            start = time.perf_counter()
            # No pool starts once the main thread has ended. A refused kernel raises again below.
            with contextlib.suppress(RuntimeError):
                self._compile(missing)
            self.seconds += time.perf_counter() - start
        return [self.pipeline(kernel) for kernel in kernels]

    def _compile(self, kernels: list[Kernel]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self.wanted = len(self) + len(kernels)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS)) as executor:
            list(executor.map(self.pipeline, kernels))

    def pipeline(self, kernel: Kernel) -> Pipeline:
        # Of two threads that compile at once, both get the pipeline that stays here: queued work
        # relies on that to keep it alive.
        return self._pipelines.get(kernel) or self._pipelines.setdefault(
            kernel, self._build(kernel)
        )

    def _build(self, kernel: Kernel) -> Pipeline:
        if self.target.is_cpu:
            return Pipeline(self._context, b"", kernel.name, kernel.name)
        try:
            library = Library(self._context, metal_source(kernel, self._context.kind))
            pipeline = library._build(kernel.entry_name, str(kernel))
        except CompileError as error:
            raise CompileError(f"kernel {kernel} did not compile:\n{error}") from None
        if pipeline.max_threads < kernel.threads:
            raise CompileError(
                f"kernel {kernel} needs {kernel.threads} threads per group, "
                f"but this GPU gives it {pipeline.max_threads}"
            )
        return pipeline
