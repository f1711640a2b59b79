// The tokens that top-k and top-p choose among. Histograms find where to cut, so nothing is sorted.
#pragma once

#include "segment.h"

// Filters keep the tokens above a logit, and those at it up to some token.
struct Cut {
    float logit = -INF;
    int32_t token = INT32_MAX;

    I32 keeps(F32 logits, I32 tokens) const {
        return (logits > logit) | ((logits == logit) & (tokens <= token));
    }
    void raise_to(float least) { *this = least > logit ? Cut{least, INT32_MAX} : *this; }
};

class Survivors {
  public:
    Survivors(Arena &arena, int64_t most)
        : entries(arena.take<uint64_t>(most)), values(arena.take<float>(round_up(most, LANES))) {}

    int64_t count = 0;

    // Adds the tokens from `first` on that the cut keeps.
    template <typename T>
    void collect(const T *logits, int64_t first, int64_t length, Cut cut) {
        for (int64_t at = 0; at < length; at += LANES) {
            const F32 x = load_logits(logits + at, length - at) + 0.f; // so that -0 becomes 0
            uint32_t found = mask_bits((x >= cut.logit) & (x > -INF));
            for (; found; found &= found - 1) {
                const int lane = __builtin_ctz(found);
                const uint32_t bits = U32(x)[lane], key = bits >> 31 ? ~bits : bits | SIGN;
                entries[count] = uint64_t(key) << 32 | ~uint32_t(first + at + lane);
                values[count++] = x[lane];
            }
        }
    }

    // Keeps the k best. There must be at least one.
    Cut keep_count(int32_t k) {
        return keep(k, [](int64_t) { return 1.0; });
    }

    // Keeps the fewest whose weights reach `share` of `total`; 0 stands for their own sum.
    Cut keep_mass(float share, double total, float best, float sharpness) {
        double sum = 0;
        for (int64_t at = 0; at < count; at += LANES) {
            const F32 weights = weights_of(load_logits(values + at, count - at), best, sharpness);
            store(values + at, weights);
            sum += reduce_sum(weights);
        }
        const float need = float(share * (total > 0 ? total : sum));
        return keep(need, [&](int64_t index) { return double(values[index]); });
    }

  private:
    static constexpr uint32_t SIGN = 0x80000000u;
    static constexpr int BIN_BITS = 8, BINS = 1 << BIN_BITS;

    struct Bin {
        double amount = 0;
        uint64_t low = UINT64_MAX, high = 0;
    };

    // The last of the fewest entries whose amounts reach `need`, or else the last of all.
    template <typename Amount>
    uint64_t last_needed(double need, const Amount &amount_of) const {
        Bin range;
        for (int64_t index = 0; index < count; ++index)
            range = {0, min(entries[index], range.low), max(entries[index], range.high)};
        while (range.low < range.high) {
            const int shift = max(64 - __builtin_clzll(range.high - range.low) - BIN_BITS, 0);
            Bin bins[BINS];
            for (int64_t index = 0; index < count; ++index) {
                const uint64_t entry = entries[index];
                if (range.high - entry > range.high - range.low)
                    continue;
                Bin &bin = bins[(range.high - entry) >> shift];
                bin = {bin.amount + amount_of(index), min(entry, bin.low), max(entry, bin.high)};
            }
            const Bin *bin = bins;
            for (; bin < bins + BINS && bin->amount < need; ++bin)
                need -= bin->amount;
            if (bin == bins + BINS)
                break;
            range = *bin;
        }
        return range.low;
    }

    template <typename Amount>
    Cut keep(double need, const Amount &amount_of) {
        const uint64_t last = last_needed(need, amount_of);
        int64_t kept = 0;
        for (int64_t index = 0; index < count; ++index) {
            entries[kept] = entries[index];
            values[kept] = values[index];
            kept += entries[index] >= last;
        }
        count = kept;
        const uint32_t key = uint32_t(last >> 32);
        return {bit_cast<float>(key >> 31 ? key ^ SIGN : ~key), int32_t(~uint32_t(last))};
    }

    // A logit's order key above the complement of its token: the larger entry ranks first.
    uint64_t *entries;
    float *values; // their logits, until keep_mass makes weights of them
};
