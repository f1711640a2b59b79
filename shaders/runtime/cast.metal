// Buffer.astype. Floats meet as float and integers as long, so one kernel serves every pair.
#include "common/common.h"
#include "params.h"

inline long load_integer(const device uchar *base, int dtype, long index) {
    switch (dtype) {
    case INT32:
        return ((const device int *)base)[index];
    case UINT32:
        return ((const device uint *)base)[index];
    case UINT16:
        return ((const device ushort *)base)[index];
    case UINT8:
        return base[index];
    case INT8:
        return ((const device char *)base)[index];
    default:
        return ((const device long *)base)[index];
    }
}

inline void store_integer(device uchar *base, int dtype, long index, long x) {
    if (dtype == INT64)
        ((device long *)base)[index] = x;
    else if (dtype == INT32 || dtype == UINT32)
        ((device uint *)base)[index] = uint(x);
    else if (dtype == UINT16)
        ((device ushort *)base)[index] = ushort(x);
    else
        base[index] = uchar(x);
}

KERNEL void cast(constant CastParams &p, const device uchar *source, device uchar *target,
                 Place at) {
    const long i = long(at.group.x) * at.threads + at.index;
    if (i >= p.count)
        return;
    if (p.source_dtype <= BFLOAT16) {
        const float x = load_any(source, p.source_dtype, i);
        if (p.target_dtype <= BFLOAT16)
            store_any(target, p.target_dtype, i, x);
        else
            store_integer(target, p.target_dtype, i, fabs(x) < LONG_RANGE ? long(x) : 0);
    } else {
        const long x = load_integer(source, p.source_dtype, i);
        if (p.target_dtype <= BFLOAT16)
            store_any(target, p.target_dtype, i, float(x));
        else
            store_integer(target, p.target_dtype, i, x);
    }
}
