// accept. A lane's rows are read in order, and none after the first that does not accept.
#include "cpu/kernels/sampling/row.h"
#include "speculation/params.h"

struct Inputs {
    SampleArrays sampling;
    const int32_t *drafted, *candidates;
    const void *probabilities;
    const int32_t *rows;
};

// A row's distinct candidates.
struct Shortlist {
    int count = 0;
    int32_t tokens[MAX_CANDIDATES];
    double q[MAX_CANDIDATES], masses[MAX_CANDIDATES];

    int find(int32_t token) const {
        int index = 0;
        while (index < count && tokens[index] != token)
            ++index;
        return index;
    }

    // A token that is listed twice gets both shares.
    void read(const AcceptParams &p, const Inputs &in, int64_t lane, int row) {
        const int64_t *stride = p.candidates.stride;
        for (int which = 0; which < p.width; ++which) {
            const int32_t token =
                in.candidates[lane * stride[0] + row * stride[1] + which * stride[2]];
            if (token < 0 || token >= p.sampling.vocabulary)
                continue;
            const int place = find(token);
            if (place == count) {
                tokens[count] = token;
                q[count++] = 0;
            }
            q[place] += load_unit(in.probabilities, p.probabilities, lane, row, which);
        }
    }

    double chance_of(int32_t token) const { return find(token) < count ? q[find(token)] : 0; }

    // After a rejection, takes q from the masses unless that leaves nothing. Returns the new total.
    double subtract(double others, double total) {
        double residual = 0, excess[MAX_CANDIDATES];
        for (int i = 0; i < count; ++i)
            residual += excess[i] = max(masses[i] - q[i] * total, 0.0);
        if (others + residual <= 0)
            return total;
        for (int i = 0; i < count; ++i)
            masses[i] = excess[i];
        return others + residual;
    }
};

// Writes a lane's new tokens, and returns how many there are.
template <typename T>
int settle(const AcceptParams &p, const Inputs &in, int64_t lane, int threads,
           const RowMemory &memory, int32_t *emitted) {
    const SampleParams &s = p.sampling;
    const Settings settings(s, in.sampling, lane);
    const auto uniform = [&](int row) {
        return load_unit(in.sampling.uniforms, s.uniforms, lane, row);
    };
    const int64_t all = p.drafts + 1;
    const int64_t rows = p.rows.present ? clamp(in.rows[lane * p.rows.stride[0]], 1, all) : all;
    for (int index = 0;; ++index) {
        const int64_t where = lane * p.drafted.stride[0] + index * p.drafted.stride[1];
        const int32_t given = index + 1 < rows ? in.drafted[where] : -1;
        const int32_t token = given < s.vocabulary ? max(given, -1) : -1;
        Shortlist shortlist;
        if (settings.sharpness > 0.f && token >= 0)
            shortlist.read(p, in, lane, index);
        const int64_t start = lane * s.logits.stride[0] + index * s.logits.stride[1];
        const T *logits = static_cast<const T *>(in.sampling.logits) + (s.vocabulary ? start : 0);
        Row<T> row(s, settings, logits, memory,
                   {shortlist.count, shortlist.tokens, shortlist.masses}, {index, emitted});

        bool accepted = false;
        if (!row.scan(threads)) {
            emitted[index] = -1;
        } else if (settings.sharpness == 0.f) {
            emitted[index] = row.first_best();
            accepted = token >= 0 && emitted[index] == token;
        } else {
            const double others = row.unlisted_mass(), total = others + row.weigh_listed();
            accepted = token >= 0 &&
                       uniform(index) * shortlist.chance_of(token) * total < row.weight(token);
            emitted[index] =
                accepted ? token : row.draw(shortlist.subtract(others, total), uniform(p.drafts));
        }
        if (!accepted)
            return index + 1;
    }
}

mrt_status run(Cpu cpu, const AcceptParams &p, const void *logits, const int32_t *drafted,
               const int32_t *candidates, const void *probabilities, const void *temperature,
               const void *uniforms, const int32_t *rows, const int32_t *top_k, const void *top_p,
               const void *min_p, const int32_t *counts, const void *presence_penalty,
               const void *repetition_penalty, int32_t *keep, int32_t *tokens, int32_t *anchors) {
    const SampleParams &s = p.sampling;
    const SampleArrays arrays = {logits, temperature,      uniforms,          top_k, top_p, min_p,
                                 counts, presence_penalty, repetition_penalty};
    const Inputs in = {arrays, drafted, candidates, probabilities, rows};
    return for_each_lane(cpu, s, [&](int64_t lane, int threads, const RowMemory &memory) {
        int32_t emitted[MAX_ROWS];
        const int count = with_dtype(s.logits.dtype, [&](auto type) {
            return settle<decltype(type)>(p, in, lane, threads, memory, emitted);
        });
        for (int index = 0; index <= p.drafts; ++index)
            tokens[lane * s.tokens.stride[0] + index * s.tokens.stride[1]] =
                index < count ? emitted[index] : -1;
        keep[lane * p.keep.stride[0]] = count;
        anchors[lane * p.anchors.stride[0]] = emitted[count - 1];
    });
}
