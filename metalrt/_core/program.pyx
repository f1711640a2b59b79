"""A plan as flat C arrays, so that running it again takes no Python."""

from metalrt._core.hazards cimport meet
from metalrt._core.pipeline cimport Pipeline
from metalrt._core.view cimport describe, range_of

from metalrt._dtypes import CODES
from metalrt._plan.overlap import overlap

cdef int _PARAMS = -1, _ABSENT = -2, _SCRATCH = -3
cdef size_t _SCRATCH_ALIGNMENT = 256
cdef Py_ssize_t _BRIEF_ELEMENTS = 4096  # the CPU keeps the GIL for arrays up to this size
cdef Py_ssize_t _MOST_DISJOINT = 256


cdef class Program:
    def __cinit__(self, bytes key not None, tuple options, plan, tuple layouts not None):
        cdef Py_ssize_t i, first_result = len(layouts) - len(plan.results)
        self.key, self.options, self.plan = key, options, plan
        self.bounds, self.arrays = plan.bounds, []
        self.layouts, self.first_result = layouts, first_result
        for i in plan.written:
            self.written |= <uint64_t>1 << i

        self.results = <View *>self._array(len(plan.results), sizeof(View))
        for i, result in enumerate(plan.results):
            if result is None:
                continue
            describe(&self.results[i], "", result.shape, None, 0, CODES[result.dtype])
            self.result_bytes += self.results[i].high
            if layouts[first_result + i] is None:
                self.missing |= <uint64_t>1 << (first_result + i)

        for array in (*layouts[:first_result], *plan.results):
            if array is not None and array.size > _BRIEF_ELEMENTS:
                self.releases_gil = True
        self._lay_out()

    cdef void *_array(self, size_t count, size_t size) except NULL:
        cdef bytearray zeros = bytearray(count * size)
        self.arrays.append(zeros)
        return <char *>zeros

    cdef int _lay_out(self) except -1:
        """Lays the dispatches out for the bridge, and the scratch arrays in one block."""
        cdef Py_ssize_t i, slots = len(self.layouts)
        cdef int64_t start
        plan = self.plan
        self.kernels = tuple([dispatch.kernel for dispatch in plan.dispatches])

        starts, end = [], 0
        for scratch in plan.scratch:
            starts.append(end)
            end += scratch.size * scratch.itemsize
            end += -end % _SCRATCH_ALIGNMENT
        if end >= 2**56:
            raise ValueError(f"scratch must fit in memory, got {end} bytes")
        self.scratch_bytes = end

        self.dispatch_count = len(plan.dispatches)
        self.recipe_count = sum([1 + len(dispatch.bindings) for dispatch in plan.dispatches])
        self.dispatches = <mrt_dispatch *>self._array(self.dispatch_count, sizeof(mrt_dispatch))
        self.recipes = <Recipe *>self._array(self.recipe_count, sizeof(Recipe))
        cdef Recipe *recipe = self.recipes
        for i, dispatch in enumerate(plan.dispatches):
            self.dispatches[i].argument_count = 1 + len(dispatch.bindings)
            self.dispatches[i].groups = dispatch.groups
            self.dispatches[i].threads = [dispatch.kernel.threads, 1, 1]
            params = dispatch.params  # which the plan keeps alive
            recipe.slot, recipe.params, recipe.size = _PARAMS, params, len(params)
            recipe += 1
            for binding in dispatch.bindings:
                if binding is None:
                    recipe.slot = _ABSENT
                else:
                    recipe.slot, recipe.offset, recipe.low, recipe.high, recipe.written = binding
                if recipe.slot >= slots:
                    start = starts[recipe.slot - slots]
                    recipe.slot = _SCRATCH
                    recipe.offset += start
                    recipe.low += start
                    recipe.high += start
                recipe += 1

    cdef int build(self, registry) except -1:
        """Compiles the kernels. A capture does without, and compiles all of its own at its end."""
        cdef size_t i
        pipelines = tuple(registry.pipelines([d.kernel for d in self.plan.dispatches]))
        for i in range(self.dispatch_count):
            self.dispatches[i].pipeline = (<Pipeline?>pipelines[i]).handle
        self.kernels, self.built = pipelines, True

    cdef int check_overlap(self, str name, const View **views) except -1:
        """Refuses a call in which a written array shares a byte with any other."""
        cdef Range[MAX_SLOTS] ranges
        cdef int[MAX_SLOTS] slots
        cdef int i, j, count = 0
        for i in range(len(self.layouts)):
            if views[i]:
                ranges[count], slots[count] = range_of(views[i], self.written >> i & 1), i
                count += 1
        for i in range(count):
            if ranges[i].written:
                for j in range(count):
                    if meet(ranges[i], ranges[j]) and i != j:
                        self._check_exactly(name, views, slots[i], slots[j])

    cdef int _check_exactly(self, str name, const View **views, int first, int second) except -1:
        cdef int64_t distance = views[second].address - views[first].address
        if self.disjoint is None or len(self.disjoint) >= _MOST_DISJOINT:
            self.disjoint = {(*slots, 0): None for slots in self.plan.in_place}
        if (first, second, distance) not in self.disjoint:
            written, other = self.layouts[first], self.layouts[second]
            if overlap(written, other, distance):
                raise ValueError(
                    f"{name}: {written.name} is written, so it must not overlap {other.name}"
                )
            self.disjoint[first, second, distance] = None

    cdef size_t work_bytes(self) noexcept:
        cdef size_t each = sizeof(mrt_argument) + sizeof(Range)
        return self.dispatch_count * sizeof(mrt_dispatch) + self.recipe_count * each

    cdef Work fill(self, void *space, const View **views, const View *scratch) noexcept:
        """Writes one call's dispatches into `work_bytes()` of space."""
        cdef mrt_dispatch *dispatches = <mrt_dispatch *>space
        cdef mrt_argument *arguments = <mrt_argument *>(dispatches + self.dispatch_count)
        cdef Range *ranges = <Range *>(arguments + self.recipe_count)
        cdef const Recipe *recipe
        cdef const View *view
        cdef size_t i, used = 0
        for i in range(self.dispatch_count):
            dispatches[i] = self.dispatches[i]
            dispatches[i].arguments = arguments + used
            used += dispatches[i].argument_count
        for i in range(self.recipe_count):
            recipe = &self.recipes[i]
            if recipe.slot == _PARAMS or recipe.slot == _ABSENT:
                arguments[i] = mrt_argument(NULL, 0, recipe.params, recipe.size)
                ranges[i] = Range(0, 0, False)
            else:
                view = scratch if recipe.slot == _SCRATCH else views[recipe.slot]
                arguments[i] = mrt_argument(view.handle, view.offset + recipe.offset, NULL, 0)
                ranges[i] = Range(
                    view.address + recipe.low, view.address + recipe.high, recipe.written
                )
        return Work(dispatches, ranges, self.dispatch_count, self.result_bytes, self.releases_gil)
