// Scores as unsigned integers in the same order. Selection compares these, because Apple GPUs flush
// subnormals to zero in float comparisons.
#pragma once

#include "common.h"

// +inf has the largest key, so a NaN of either sign wraps around to below -inf. -0 equals +0.
#define KEY_OF_ZERO 0x807fffffu
#define LOWEST_KEY 0x00ffffffu // that of -inf
#define NAN_BITS 0x7fc00000u

inline uint key_of_bits(uint bits) {
    return int(bits) < 0 ? (KEY_OF_ZERO + 0x80000000u) - bits : KEY_OF_ZERO + bits;
}

inline uint order_key(float score) {
    return key_of_bits(as_type<uint>(score));
}

// The score whose key this is; zero comes back as +0.
inline float key_score(uint key) {
    return as_type<float>(key < KEY_OF_ZERO ? (KEY_OF_ZERO + 0x80000000u) - key
                                            : key - KEY_OF_ZERO);
}
