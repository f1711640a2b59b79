// Checks every load and store of a shader: its bounds, its alignment, and in threadgroup memory,
// that a barrier separates it from other threads' conflicting accesses.
//
// Shaders are compiled with ThreadSanitizer's instrumentation, which calls a function before each
// access, and linked to the functions here instead of to its runtime.
#include <stdlib.h>
#include <string.h>

#include "runtime.h"

namespace simulator {
namespace {

enum Access { READ, WRITE, ATOMIC, ACCESS_KINDS };
const char *const ACCESS_NAMES[] = {"read", "write", "atomic access"};

struct Stamp {
    uint64_t time : 44;
    uint64_t simd : 8;
    uint64_t lane : 8;  // or SEVERAL_LANES
    uint64_t bytes : 4; // which of the word's
};
constexpr unsigned SEVERAL_LANES = 255;

// For one word of threadgroup memory, the earliest access of each kind that may yet be raced with.
struct History {
    Stamp stamps[ACCESS_KINDS];
};

struct Region {
    uintptr_t low;
    size_t size;
    bool writable;
    const char *name; // of a buffer argument
    History *history; // of a threadgroup variable

    bool holds(uintptr_t address, size_t bytes) const {
        return address - low < size && bytes <= size - (address - low);
    }
};

Region *regions;
size_t region_count;
History *histories;

// The region that an instruction touched last, by a hash of its address.
constexpr size_t GUESSES = 1024;
uint16_t guesses[GUESSES];

// Time advances at each barrier. What came before these times is ordered before what comes now.
uint64_t now = 1, group_ordered, simd_ordered[SIMULATOR_MAX_THREADS / SIMD_WIDTH];

size_t words_of(const Variable &variable) {
    return variable.size / 4 + 2;
}

bool is_unordered(Stamp stamp, unsigned simd, unsigned lane) {
    return stamp.time >= group_ordered &&
           (stamp.simd != simd || (stamp.lane != lane && stamp.time >= simd_ordered[simd]));
}

void check_races(const Region &region, uintptr_t address, size_t size, Access access,
                 const void *code) {
    const unsigned simd = current->index / SIMD_WIDTH, lane = current->index % SIMD_WIDTH;
    for (const uintptr_t end = address + size; address < end; address = (address | 3) + 1) {
        const unsigned bytes = (end - address < 4 ? (1 << (end - address)) - 1 : 15) << address % 4;
        Stamp *stamps = region.history[address / 4 - region.low / 4].stamps;
        for (int kind = 0; kind < ACCESS_KINDS; ++kind) {
            const Stamp other = stamps[kind];
            const bool conflicts = kind != access || access == WRITE;
            if (conflicts && is_unordered(other, simd, lane) && (other.bytes & bytes))
                fail(code,
                     "race: no barrier separates this %s of threadgroup memory, at byte %zu of a "
                     "variable, from a %s in SIMD group %u",
                     ACCESS_NAMES[access], address - region.low, ACCESS_NAMES[kind],
                     unsigned(other.simd));
        }
        Stamp &own = stamps[access];
        if (!is_unordered(own, simd, lane) || own.bytes != (bytes & 15))
            own = {now, simd, lane, bytes & 15};
        else if (own.simd == simd)
            own.lane = SEVERAL_LANES;
    }
}

[[noreturn]] void fail_bounds(uintptr_t address, size_t size, Access access, const void *code) {
    const Region *nearest = nullptr;
    uintptr_t least = 1ull << 36;
    for (const Region *region = regions; region < regions + region_count; ++region) {
        const uintptr_t end = region->low + region->size;
        const uintptr_t distance = address < region->low ? region->low - address
                                   : address > end       ? address - end
                                                         : 0;
        if (region->name && distance < least)
            nearest = region, least = distance;
    }
    if (!nearest)
        fail(code, "out of bounds: %s of %zu bytes at %#lx", ACCESS_NAMES[access], size, address);
    fail(code, "out of bounds: %s of %zu bytes at byte %ld of %s, which has %zu %s bytes",
         ACCESS_NAMES[access], size, long(address - nearest->low), nearest->name, nearest->size,
         nearest->writable ? "writable" : "read-only");
}

__attribute__((noinline)) uint16_t find_region(uintptr_t address, size_t size, Access access,
                                               const void *code) {
    for (size_t index = 0; index < region_count; ++index)
        if (regions[index].holds(address, size) && (access == READ || regions[index].writable))
            return index;
    fail_bounds(address, size, access, code);
}

inline __attribute__((always_inline)) void check(uintptr_t address, size_t size, size_t alignment,
                                                 Access access, const void *code) {
    if (address >= uintptr_t(__builtin_frame_address(0)) && address < current->stack_top)
        return;
    uint16_t &guess = guesses[uintptr_t(code) / 4 % GUESSES];
    if (!regions[guess].holds(address, size) || (access != READ && !regions[guess].writable))
        guess = find_region(address, size, access, code);
    if (address % alignment)
        fail(code, "misaligned %s of %zu bytes at %#lx", ACCESS_NAMES[access], size, address);
    if (regions[guess].history)
        check_races(regions[guess], address, size, access, code);
}

void check_range(const void *start, size_t size, Access access, const void *code) {
    if (size)
        check(uintptr_t(start), size, 1, access, code);
}

} // namespace

void allow_reads(const void *low, size_t size) {
    regions[region_count++] = {uintptr_t(low), size, false, nullptr, nullptr};
}

void map_memory(const SimulatorKernel &kernel, const SimulatorDispatch &dispatch) {
    const Program &program = *static_cast<const Program *>(kernel.program);
    size_t count = kernel.argument_count + 2, words = 0;
    for (const Variable *v = program.threadgroup_variables; v; v = v->next)
        count += 1, words += words_of(*v);
    free(regions);
    free(histories);
    regions = static_cast<Region *>(calloc(count, sizeof(Region)));
    histories = static_cast<History *>(calloc(words + 1, sizeof(History)));
    if (!regions || !histories)
        abort();
    memset(guesses, 0, sizeof guesses);

    region_count = words = 0;
    for (const Variable *v = program.threadgroup_variables; v; v = v->next) {
        regions[region_count++] = {uintptr_t(v->address), v->size, true, "a threadgroup variable",
                                   histories + words};
        words += words_of(*v);
    }
    for (unsigned index = 0; index < kernel.argument_count; ++index) {
        const SimulatorArgument &argument = kernel.arguments[index];
        const SimulatorBinding &binding = dispatch.bindings[argument.slot];
        const uintptr_t low = uintptr_t(binding.low), high = uintptr_t(binding.high);
        regions[region_count++] = {low, high - low, argument.written, argument.name, nullptr};
    }
    allow_reads(program.constants_low, program.constants_high - program.constants_low);
}

// All bits set is a NaN in every float type.
void clear_threadgroup_memory() {
    for (size_t index = 0; index < region_count && regions[index].history; ++index)
        memset(reinterpret_cast<void *>(regions[index].low), 0xff, regions[index].size);
    order_threadgroup();
}

void order_threadgroup() {
    group_ordered = ++now;
}

void order_simd_group(unsigned simd) {
    simd_ordered[simd] = ++now;
}

uint32_t threadgroup_bytes(const Variable *variables) {
    return variables ? (variables->size + 15) / 16 * 16 + threadgroup_bytes(variables->next) : 0;
}

#define CALLER __builtin_return_address(0)

unsigned atomic(Operation operation, Number number, unsigned long address, unsigned word) {
    check(address, 4, 4, ATOMIC, CALLER);
    unsigned &object = *reinterpret_cast<unsigned *>(address);
    const unsigned old = object;
    object = combine(operation, number, old, word);
    return old;
}

// The linker adds __wrap_ to these names (toolchain.py), so that a real sanitizer in the same
// process is not disturbed.
extern "C" {

#define HOOK(name, size, alignment, access)                                                        \
    void __wrap___tsan_##name##size(uintptr_t address) {                                           \
        check(address, size, alignment, access, CALLER);                                           \
    }
#define HOOKS(size)                                                                                \
    HOOK(read, size, size, READ)                                                                   \
    HOOK(write, size, size, WRITE)                                                                 \
    HOOK(unaligned_read, size, 1, READ)                                                            \
    HOOK(unaligned_write, size, 1, WRITE)
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)

void __wrap___tsan_init() {}

void *__wrap___tsan_memset(void *target, int byte, size_t size) {
    check_range(target, size, WRITE, CALLER);
    return memset(target, byte, size);
}

void *__wrap___tsan_memmove(void *target, const void *source, size_t size) {
    check_range(source, size, READ, CALLER);
    check_range(target, size, WRITE, CALLER);
    return memmove(target, source, size);
}
void *__wrap___tsan_memcpy(void *, const void *, size_t)
    __attribute__((alias("__wrap___tsan_memmove")));

void __wrap___ubsan_handle_out_of_bounds_minimal_abort() {
    fail(CALLER, "out of bounds: an index is outside its array");
}

void __wrap___ubsan_handle_divrem_overflow_minimal_abort() {
    fail(CALLER, "integer division by zero");
}

// Apple GPUs wrap such a count, and NVIDIA GPUs clamp it.
void __wrap___ubsan_handle_shift_out_of_bounds_minimal_abort() {
    fail(CALLER, "a shift by a negative count, or by the type's width or more");
}

} // extern "C"

} // namespace simulator
