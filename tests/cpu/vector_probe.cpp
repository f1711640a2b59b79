// Applies the vector headers' functions to arrays, for test_vector.py.
#include "cpu/simd/vector_math.h"

#define PROBE(name, From, To, result)                                                              \
    extern "C" __attribute__((visibility("default"))) void probe_##name(const void *from,          \
                                                                        void *to, int64_t count) { \
        for (int64_t i = 0; i < count; i += LANES) {                                               \
            const F32 x = load(static_cast<const From *>(from) + i, count - i);                    \
            store(static_cast<To *>(to) + i, result, count - i);                                   \
        }                                                                                          \
    }

PROBE(exp, float, float, exp(x))
PROBE(log, float, float, log(x))
PROBE(softplus, float, float, softplus(x))
PROBE(sigmoid, float, float, sigmoid(x))
PROBE(silu, float, float, silu(x))
PROBE(from_float16, Half, float, x)
PROBE(from_bfloat16, Bfloat, float, x)
PROBE(to_float16, float, Half, x)
PROBE(to_bfloat16, float, Bfloat, x)
