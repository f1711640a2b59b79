// The strided copy that serves Buffer.copy_from, and stages layouts that a kernel cannot read.
#include "runtime/params.h"

constexpr int MAX_AXES = sizeof CopyParams::shape / sizeof(int64_t);
constexpr int64_t PART_BYTES = 1 << 16;
constexpr int64_t TILE = 32; // units each way, when the source and target run along different axes

struct Axis {
    int64_t length, read, write; // strides in bytes
};

// Copies a rectangle: `along` is the axis on which the target is densest.
template <int UNIT>
void copy_block(const char *source, char *target, Axis along, Axis across) {
    for (int64_t row = 0; row < across.length; ++row) {
        const char *from = source + row * across.read;
        char *to = target + row * across.write;
        if (along.read == UNIT && along.write == UNIT && along.length * UNIT >= 64) {
            __builtin_memcpy(to, from, along.length * UNIT);
            continue;
        }
        for (int64_t i = 0; i < along.length; ++i)
            __builtin_memcpy(to + i * along.write, from + i * along.read, UNIT);
    }
}

// The axis to pair with the first: the source's densest, so that a transpose uses whole lines.
int second_axis(const Axis *axes, int count) {
    const auto distance = [&](int axis) { return __builtin_llabs(axes[axis].read); };
    int densest = 0;
    for (int axis = 1; axis < count; ++axis)
        if (distance(axis) != 0 && distance(axis) < distance(densest))
            densest = axis;
    return densest;
}

mrt_status run(Cpu cpu, const CopyParams &p, const char *source, char *target) {
    const auto copy = p.unit == 1    ? copy_block<1>
                      : p.unit == 2  ? copy_block<2>
                      : p.unit == 4  ? copy_block<4>
                      : p.unit == 16 ? copy_block<16>
                                     : nullptr;
    if (!copy || p.axes < 1 || p.axes > MAX_AXES)
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "strided_copy: no copy of %d axes in %d bytes",
                                p.axes, p.unit);
    if (p.count == 0)
        return MRT_OK;
    source += p.source_start * p.unit;
    target += p.target_start * p.unit;
    Axis axes[MAX_AXES];
    axes[1] = {1, 0, 0};
    for (int axis = 0; axis < p.axes; ++axis)
        axes[axis] = {p.shape[axis], p.source_stride[axis] * p.unit,
                      p.target_stride[axis] * p.unit};
    if (p.axes <= 2 && p.count * p.unit <= 4096) {
        copy(source, target, axes[0], axes[1]);
        return MRT_OK;
    }

    const int paired = second_axis(axes, p.axes);
    const Axis along = axes[0], across = axes[max(paired, 1)];
    axes[max(paired, 1)] = axes[1];
    const int64_t width = min(along.length, paired ? TILE : PART_BYTES / p.unit);
    const int64_t height = min(across.length, PART_BYTES / (width * p.unit));
    const int64_t columns = ceil_div(along.length, width), rows = ceil_div(across.length, height);
    const int64_t blocks = p.count / (along.length * across.length) * columns * rows;
    const int64_t blocks_per_part = PART_BYTES / (width * height * p.unit);

    const auto copy_part = [&](int64_t part, int) {
        const int64_t end = min(blocks, (part + 1) * blocks_per_part);
        for (int64_t block = part * blocks_per_part; block < end; ++block) {
            const int64_t x = block % columns * width, y = block / columns % rows * height;
            int64_t from = x * along.read + y * across.read,
                    to = x * along.write + y * across.write;
            int64_t rest = block / columns / rows;
            for (int axis = 2; axis < p.axes; rest /= axes[axis++].length) {
                from += rest % axes[axis].length * axes[axis].read;
                to += rest % axes[axis].length * axes[axis].write;
            }
            copy(source + from, target + to,
                 {min(width, along.length - x), along.read, along.write},
                 {min(height, across.length - y), across.read, across.write});
        }
    };
    parallel(cpu.threads_for(0.05 * p.count * p.unit), ceil_div(blocks, blocks_per_part),
             copy_part);
    return MRT_OK;
}
