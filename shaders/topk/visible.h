// How much of a row counts. Shaders and CPU kernels both include this.
#pragma once

// `given` is a length if `ratio` is 0. Otherwise it is the position of query 0, and a key stands
// for `ratio` positions. Whatever it holds, the result is in 0..length.
inline int32_t visible_length(int32_t given, int32_t query, int32_t ratio, int32_t length) {
    const int64_t end = ratio == 0 ? int64_t(given) : int64_t(given) + query + 1;
    if (end <= 0)
        return 0;
    const uint32_t count = ratio > 1 ? uint32_t(end) / uint32_t(ratio) : uint32_t(end);
    return count < uint32_t(length) ? int32_t(count) : length;
}
