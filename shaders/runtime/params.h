#pragma once

// A strided copy of `count` units of `unit` bytes. Axes are listed innermost first, and positions
// are in units, from the lowest address of each array.
struct CopyParams {
    int64_t count;
    int64_t source_start;
    int64_t target_start;
    int64_t shape[9];
    int64_t source_stride[9];
    int64_t target_stride[9];
    int32_t axes;
    int32_t unit;
};

// A float beyond this, or NaN, is cast to the integer 0.
#define LONG_RANGE 9223372036854775808.0f

// A cast of contiguous elements.
struct CastParams {
    int64_t count;
    int32_t source_dtype;
    int32_t target_dtype;
};

struct UploadParams {
    uint32_t count;
    uint32_t words[255];
};
