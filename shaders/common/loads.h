// Loads and byte accesses that NVRTC needs spelt out. In Metal they are the plain ones.
#pragma once

#include "common.h"

// From 1 to 16 aligned bytes, padded with zeros. NVRTC would move a plain load down to its use, to
// save registers, and then wait for each in turn. These stay before the next `issue_fetches`.
template <int Bytes>
inline uint4 fetch_bytes(const device void *from) {
    uint4 to = uint4(0u);
#ifdef __CUDACC_RTC__
    if (Bytes == 16)
        asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                     : "l"(from));
    else if (Bytes == 8)
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(to.x), "=r"(to.y) : "l"(from));
    else
        asm volatile("ld.global.u%2 %0, [%1];" : "=r"(to.x) : "l"(from), "n"(8 * Bytes));
#else
    if (Bytes == 16)
        to = *(const device uint4 *)from;
    else if (Bytes == 8)
        to.xy = *(const device uint2 *)from;
    else if (Bytes == 4)
        to.x = *(const device uint *)from;
    else
        to.x = Bytes == 2 ? uint(*(const device ushort *)from) : uint(*(const device uchar *)from);
#endif
    return to;
}

inline void issue_fetches() {
#ifdef __CUDACC_RTC__
    asm volatile("pmevent 0;"); // only counts for a profiler, but no load moves across it
#endif
}

inline uint byte_of(uint word, int i) {
#ifdef __CUDACC_RTC__
    return __byte_perm(word, 0u, 0x4440 + i);
#else
    return as_type<uchar4>(word)[i];
#endif
}
