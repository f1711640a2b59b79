// Threefry-2x32 with 20 rounds (Salmon et al., 2011), for the shader and the CPU kernel alike.
#pragma once

template <typename Word>
inline Word rotated(Word x, int distance) {
    return (x << distance) | (x >> (32 - distance));
}

// The top 24 bits of the first word that a key makes of the counter (first, second). A Word is a
// 32-bit unsigned integer, or a vector of them.
template <typename Word>
inline Word random_bits(uint32_t key_low, uint32_t key_high, Word first, Word second) {
    const uint32_t keys[3] = {key_low, key_high, key_low ^ key_high ^ 0x1bd11bdau};
    const int distances[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    first += keys[0];
    second += keys[1];
    for (uint32_t stage = 1; stage <= 5; ++stage) {
        for (uint32_t turn = 0; turn < 4; ++turn) {
            first += second;
            second = rotated(second, distances[(stage - 1) % 2 * 4 + turn]) ^ first;
        }
        first += keys[stage % 3];
        second += keys[(stage + 1) % 3] + stage;
    }
    return first >> 8;
}
