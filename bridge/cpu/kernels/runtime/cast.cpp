// Buffer.astype. Floats meet as float and integers as int64_t, a block at a time.
#include "runtime/params.h"

constexpr int64_t BLOCK = 256, PART = 64 * BLOCK;

// Calls body(T{}), where T is an integer dtype's type.
template <typename Body>
void with_integer(int dtype, const Body &body) {
    dtype == INT32    ? body(int32_t{})
    : dtype == UINT32 ? body(uint32_t{})
    : dtype == UINT16 ? body(uint16_t{})
    : dtype == UINT8  ? body(uint8_t{})
    : dtype == INT8   ? body(int8_t{})
                      : body(int64_t{});
}

void cast_block(const CastParams &p, const void *source, void *target, int64_t start) {
    const int64_t count = min(BLOCK, p.count - start);
    const bool from_float = p.source_dtype <= BFLOAT16, to_float = p.target_dtype <= BFLOAT16;
    float floats[BLOCK];
    int64_t integers[BLOCK];
    if (from_float)
        for (int64_t i = 0; i < count; i += LANES)
            store(floats + i, load_any(source, p.source_dtype, start + i, count - i));
    else
        with_integer(p.source_dtype, [&](auto type) {
            for (int64_t i = 0; i < count; ++i)
                integers[i] = static_cast<const decltype(type) *>(source)[start + i];
        });

    for (int64_t i = 0; from_float && !to_float && i < count; ++i)
        integers[i] = __builtin_fabsf(floats[i]) < LONG_RANGE ? int64_t(floats[i]) : 0;
    for (int64_t i = 0; !from_float && to_float && i < count; ++i)
        floats[i] = float(integers[i]);

    if (to_float)
        for (int64_t i = 0; i < count; i += LANES)
            store_any(target, p.target_dtype, start + i, load(floats + i, count - i), count - i);
    else
        with_integer(p.target_dtype, [&](auto type) {
            for (int64_t i = 0; i < count; ++i)
                static_cast<decltype(type) *>(target)[start + i] = decltype(type)(integers[i]);
        });
}

mrt_status run(Cpu cpu, const CastParams &p, const void *source, void *target) {
    parallel(cpu.threads_for(0.3 * p.count), ceil_div(p.count, PART), [&](int64_t part, int) {
        for (int64_t start = part * PART; start < min(p.count, (part + 1) * PART); start += BLOCK)
            cast_block(p, source, target, start);
    });
    return MRT_OK;
}
