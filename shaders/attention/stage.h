// Copies heads of 16-bit queries, keys or values to threadgroup memory, through registers.
#pragma once

#include "splits.h"

// A thread's share of `Count` heads of `Units` 16-byte units. ABREAST threads share a head, and the
// threadgroup takes ROUNDS rounds to cover them all.
template <int Count, int Units, int Threads>
struct Share {
    enum {
        ABREAST = Threads > 8 * Count ? Threads / Count : 8,
        ROUNDS = Count * ABREAST / Threads,
        EACH = Units / ABREAST,
    };
    uint4 held[ROUNDS * EACH];

    static int head(int round, Place at) {
        return round * (Threads / ABREAST) + int(at.index / uint(ABREAST));
    }

    // `origins` has the first unit of the thread's head in each round.
    void fetch(int dim, const device uchar *from, thread const int *origins, Place at) thread {
        const int first = int(at.index % uint(ABREAST));
        UNROLL for (int round = 0; round < ROUNDS; ++round) {
            const device uint4 *own = (const device uint4 *)from + (origins[round] + first);
            const int left = dim / 8 - first;
            UNROLL for (int n = 0; n < EACH; ++n) {
                held[round * EACH + n] = uint4(0u);
                if (n * ABREAST < left)
                    held[round * EACH + n] = own[n * ABREAST];
            }
        }
    }

    // Heads are padded by one unit, against bank conflicts.
    void put(threadgroup uint4 *to, Place at) const thread {
        to += head(0, at) * (Units + 1) + int(at.index % uint(ABREAST));
        UNROLL for (int n = 0; n < ROUNDS * EACH; ++n) {
            to[n / EACH * (Threads / ABREAST) * (Units + 1) + n % EACH * ABREAST] = held[n];
        }
    }

    // Bit n is set if unit n holds an infinity or a NaN: adding 1 to its exponent carries into the
    // sign.
    uint spoilt(int dtype) const thread {
        const uint exponents = dtype == FLOAT16 ? 0x7c007c00u : 0x7f807f80u;
        uint bits = 0u;
        UNROLL for (int n = 0; n < ROUNDS * EACH; ++n) {
            const uint4 sums = (held[n] & exponents) + (0x80008000u - exponents);
            bits |= uint(((sums.x | sums.y | sums.z | sums.w) & 0x80008000u) != 0u) << n;
        }
        return bits;
    }

    // Fills the units whose bits are set.
    void replace(uint bits, uint filling) thread {
        UNROLL for (int n = 0; n < ROUNDS * EACH; ++n) {
            held[n] = (bits >> n & 1u) != 0u ? uint4(filling) : held[n];
        }
    }
};

// Where a thread's heads of a stage of keys lie, and which of the keys exist. A missing one is read
// from the cache's start, which saves a branch.
template <int Rounds>
struct Origins {
    int first[Rounds];
    uint present;
};

// `own` is the unchecked cell of key `lane` of the stage.
template <typename Heads>
inline Origins<Heads::ROUNDS> origins_of(constant AttentionParams &p, Cell own, int kv_head,
                                         Place at) {
    const bool exists = checked(p, own).page >= 0;
    const int origin = !exists ? 0 : unit_at(p, own, kv_head);
    Origins<Heads::ROUNDS> origins;
    UNROLL for (int round = 0; round < Heads::ROUNDS; ++round) {
        origins.first[round] = simd_shuffle(origin, ushort(Heads::head(round, at)));
    }
    origins.present = simd_sum(exists ? 1u << at.lane : 0u);
    return origins;
}
