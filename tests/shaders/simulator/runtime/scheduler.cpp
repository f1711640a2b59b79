// Runs a grid, one threadgroup at a time, with a fiber for each thread. A SIMD group runs until it
// reaches a threadgroup barrier, and each of its lanes until it needs the others.
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include "runtime.h"

extern "C" void __asan_unpoison_memory_region(const void *, size_t) __attribute__((weak));

namespace simulator {

Thread *current;

namespace {

// Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
constexpr size_t STACK_BYTES = 256 * 1024 + 320;
constexpr size_t ALL_STACK_BYTES = STACK_BYTES * SIMULATOR_MAX_THREADS;
constexpr unsigned FLUSH_SUBNORMALS = 0x9fc0; // MXCSR: flush to zero, denormals are zero

pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
char *stacks;
Thread threads[SIMULATOR_MAX_THREADS];
void *scheduler_stack_pointer;

const Program *program;
void *slots[SIMULATOR_SLOTS];
Position group; // the attributes that a threadgroup's threads share
unsigned thread_count;
bool reversed;

char message[512];
const void *faulting_code;

// swapcontext makes a system call, which costs 30 times as much.
__attribute__((naked, noinline)) void switch_stacks(void **, void *) {
    asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
        "mov %rsp, (%rdi); mov %rsi, %rsp;"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

void block(State state) {
    Thread *self = current;
    self->state = state;
    current = self->successor;
    switch_stacks(&self->stack_pointer, current ? current->stack_pointer : scheduler_stack_pointer);
}

void thread_main() {
    Position at = group;
    unsigned rest = current->index;
    at.thread_index_in_threadgroup[0] = rest;
    at.thread_index_in_simdgroup[0] = rest % SIMD_WIDTH;
    at.simdgroup_index_in_threadgroup[0] = rest / SIMD_WIDTH;
    for (int axis = 0; axis < 3; ++axis) {
        const unsigned length = at.threads_per_threadgroup[axis];
        const unsigned position = rest < length ? rest : rest % length;
        rest = rest < length ? 0 : rest / length;
        at.thread_position_in_threadgroup[axis] = position;
        at.thread_position_in_grid[axis] =
            at.threadgroup_position_in_grid[axis] * length + position;
    }
    program->entry(slots, at);
    block(State::Finished);
}

void start_thread(unsigned index) {
    // What switch_stacks pops: six registers and a return address, under an aligning word.
    void **frame = reinterpret_cast<void **>(stacks + (index + 1) * STACK_BYTES) - 8;
    frame[5] = frame[7] = nullptr;
    frame[6] = reinterpret_cast<void *>(thread_main);
    threads[index].stack_pointer = frame;
    threads[index].stack_top = uintptr_t(frame + 8);
    threads[index].index = index;
    threads[index].state = State::Ready;
}

bool same_place(const Thread &a, const Thread &b) {
    return a.state == b.state && (a.state == State::Finished || a.request.line == b.request.line) &&
           (a.state != State::AtCollective || a.request.collective == b.request.collective);
}

bool report_divergence(const Thread &a, const Thread &b) {
    const Thread *pair[] = {&a, &b};
    char places[2][64];
    for (int i = 0; i < 2; ++i) {
        const char *what =
            pair[i]->state == State::AtCollective ? "SIMD-group function" : "barrier";
        if (pair[i]->state == State::Finished)
            strcpy(places[i], "has returned");
        else
            snprintf(places[i], 64, "waits at the %s on line %d", what, pair[i]->request.line);
    }
    snprintf(message, sizeof message, "divergent threads: thread %u %s, but thread %u %s", a.index,
             places[0], b.index, places[1]);
    return false;
}

// Runs a SIMD group until each lane has returned or is at a threadgroup barrier.
bool run_simd_group(unsigned simd) {
    Thread *lanes = threads + simd * SIMD_WIDTH;
    const unsigned rest = thread_count - simd * SIMD_WIDTH;
    uint32_t live = rest < SIMD_WIDTH ? (1u << rest) - 1 : ~0u;
    for (;;) {
        for (unsigned step = 0; step < SIMD_WIDTH; ++step) {
            const unsigned lane = reversed ? step : SIMD_WIDTH - 1 - step;
            if (live >> lane & 1) {
                lanes[lane].successor = current;
                current = &lanes[lane];
            }
        }
        switch_stacks(&scheduler_stack_pointer, current->stack_pointer);
        if (message[0])
            return false;

        const Thread *waiting = nullptr;
        for (uint32_t left = live; left; left &= left - 1) {
            const Thread &thread = lanes[__builtin_ctz(left)];
            if (thread.state == State::Finished)
                live &= ~(left & -left);
            else if (!waiting)
                waiting = &thread;
            else if (!same_place(*waiting, thread))
                return report_divergence(*waiting, thread);
        }
        if (!waiting || waiting->state == State::AtGroupBarrier)
            return true;
        if (program->needs_all_lanes && ~live)
            return report_divergence(*waiting, lanes[__builtin_ctz(~live)]);
        if (waiting->state == State::AtSimdBarrier)
            order_simd_group(simd);
        else
            resolve(lanes, live);
    }
}

bool run_threadgroup() {
    clear_threadgroup_memory();
    for (unsigned index = 0; index < thread_count; ++index)
        start_thread(index);
    const unsigned count = group.simdgroups_per_threadgroup[0];
    for (;;) {
        for (unsigned step = 0; step < count; ++step)
            if (!run_simd_group(reversed ? count - 1 - step : step))
                return false;
        for (unsigned index = 1; index < thread_count; ++index)
            if (!same_place(threads[0], threads[index]))
                return report_divergence(threads[0], threads[index]);
        if (threads[0].state == State::Finished)
            return true;
        if (threads[0].orders_memory)
            order_threadgroup();
    }
}

bool run_grid(const SimulatorDispatch &dispatch) {
    uint64_t count = 1;
    for (int axis = 0; axis < 3; ++axis) {
        group.threads_per_threadgroup[axis] = dispatch.threads[axis];
        group.threadgroups_per_grid[axis] = dispatch.groups[axis];
        group.threads_per_grid[axis] = dispatch.threads[axis] * dispatch.groups[axis];
        count *= dispatch.groups[axis];
    }
    group.threads_per_simdgroup[0] = SIMD_WIDTH;
    group.simdgroups_per_threadgroup[0] = (thread_count + SIMD_WIDTH - 1) / SIMD_WIDTH;
    for (uint64_t step = 0; step < count; ++step) {
        uint64_t rest = reversed ? count - 1 - step : step;
        for (int axis = 0; axis < 3; ++axis) {
            group.threadgroup_position_in_grid[axis] = rest % dispatch.groups[axis];
            rest /= dispatch.groups[axis];
        }
        if (!run_threadgroup())
            return false;
    }
    return true;
}

bool prepare(const SimulatorKernel &kernel, const SimulatorDispatch &dispatch) {
    const uint64_t count =
        uint64_t(dispatch.threads[0]) * dispatch.threads[1] * dispatch.threads[2];
    if (!count || count > kernel.max_threads || count > SIMULATOR_MAX_THREADS) {
        snprintf(message, sizeof message, "cannot run %lu threads a group", count);
        return false;
    }
    if (!stacks) {
        void *memory = mmap(nullptr, ALL_STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (memory == MAP_FAILED) {
            strcpy(message, "no memory for the threads' stacks");
            return false;
        }
        madvise(memory, ALL_STACK_BYTES, MADV_NOHUGEPAGE);
        stacks = static_cast<char *>(memory);
    }
    program = static_cast<const Program *>(kernel.program);
    thread_count = count;
    reversed = dispatch.reversed;
    for (unsigned slot = 0; slot < SIMULATOR_SLOTS; ++slot)
        slots[slot] = dispatch.bindings[slot].pointer;
    map_memory(kernel, dispatch);
    allow_reads(slots, sizeof slots);
    return true;
}

// Appends the source lines of the faulting instruction, innermost first.
void append_source_lines(char *text, size_t size) {
    Dl_info library;
    if (!faulting_code || !dladdr(faulting_code, &library))
        return;
    char command[4096];
    snprintf(command, sizeof command, SYMBOLIZER " -p -s -f=none --obj='%s' %#tx",
             library.dli_fname,
             static_cast<const char *>(faulting_code) - 1 - static_cast<char *>(library.dli_fbase));
    if (FILE *lines = popen(command, "r")) {
        const size_t used = strlen(text);
        text[used + fread(text + used, 1, size - 1 - used, lines)] = 0;
        pclose(lines);
    }
}

} // namespace

void fail(const void *code, const char *format, ...) {
    const int used = snprintf(message, sizeof message, "thread %u: ", current->index);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + used, sizeof message - used, format, arguments);
    va_end(arguments);
    faulting_code = code;
    current->successor = nullptr;
    block(State::Finished);
    __builtin_unreachable();
}

bool run(const SimulatorKernel *kernel, const SimulatorDispatch *dispatch, char *fault,
         size_t fault_size) {
    pthread_mutex_lock(&turn);
    message[0] = 0;
    faulting_code = nullptr;
    const unsigned control = _mm_getcsr();
    _mm_setcsr(FLUSH_SUBNORMALS);
    const bool succeeded = prepare(*kernel, *dispatch) && run_grid(*dispatch);
    _mm_setcsr(control);
    if (!succeeded && fault_size) {
        const unsigned *at = group.threadgroup_position_in_grid;
        snprintf(fault, fault_size, "%s, threadgroup (%u, %u, %u): %s\n", kernel->name, at[0],
                 at[1], at[2], message);
        append_source_lines(fault, fault_size);
    }
    if (!succeeded && stacks && __asan_unpoison_memory_region)
        __asan_unpoison_memory_region(stacks, ALL_STACK_BYTES); // the abandoned frames
    pthread_mutex_unlock(&turn);
    return succeeded;
}

unsigned lane() {
    return current->index % SIMD_WIDTH;
}

void group_barrier(bool orders_memory, int line) {
    current->orders_memory = orders_memory;
    current->request.line = line;
    block(State::AtGroupBarrier);
}

void simd_barrier(int line) {
    current->request.line = line;
    block(State::AtSimdBarrier);
}

unsigned collective(Request request, unsigned word, unsigned source_lane) {
    Thread *self = current;
    self->request = request;
    self->word = word;
    self->source_lane = source_lane;
    block(State::AtCollective);
    return self->word;
}

Fragment multiply_accumulate(Fragment a, Fragment b, Fragment c, int line) {
    Thread *self = current;
    self->request = {Collective::MatrixProduct, Operation::Add, Number::Float, line};
    self->a = a;
    self->b = b;
    self->c = c;
    block(State::AtCollective);
    return self->c;
}

} // namespace simulator
