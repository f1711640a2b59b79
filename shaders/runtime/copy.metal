// The strided copy that serves Buffer.copy_from, and stages layouts that a kernel cannot read.
#include "common/common.h"
#include "params.h"

template <typename Unit>
KERNEL void strided_copy(constant CopyParams &p, const device Unit *source, device Unit *target,
                         Place at) {
    long rest = long(at.group.x) * at.threads + at.index;
    if (rest >= p.count)
        return;
    long from = p.source_start;
    long to = p.target_start;
    const int last = p.axes - 1;
    for (int axis = 0; axis < last; ++axis) {
        // 64-bit division is emulated, and many times slower.
        const long outer =
            p.count <= 0x7fffffff ? long(uint(rest) / uint(p.shape[axis])) : rest / p.shape[axis];
        const long position = rest - outer * p.shape[axis];
        from += position * p.source_stride[axis];
        to += position * p.target_stride[axis];
        rest = outer;
    }
    target[to + rest * p.target_stride[last]] = source[from + rest * p.source_stride[last]];
}
