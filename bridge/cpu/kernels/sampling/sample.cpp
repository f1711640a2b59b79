// sample.
#include "row.h"

template <typename T>
int32_t choose(const SampleParams &p, const SampleArrays &in, int64_t lane, int threads,
               const RowMemory &memory) {
    const Settings settings(p, in, lane);
    const int64_t start = p.vocabulary ? lane * p.logits.stride[0] : 0;
    Row<T> row(p, settings, static_cast<const T *>(in.logits) + start, memory);
    if (!row.scan(threads))
        return -1;
    if (settings.sharpness == 0.f)
        return row.first_best();
    return row.draw(row.unlisted_mass(), load_unit(in.uniforms, p.uniforms, lane, 0));
}

mrt_status run(Cpu cpu, const SampleParams &p, const void *logits, const void *temperature,
               const void *uniforms, const int32_t *top_k, const void *top_p, const void *min_p,
               const int32_t *counts, const void *presence_penalty, const void *repetition_penalty,
               int32_t *tokens) {
    const SampleArrays in = {logits, temperature,      uniforms,          top_k, top_p, min_p,
                             counts, presence_penalty, repetition_penalty};
    return for_each_lane(cpu, p, [&](int64_t lane, int threads, const RowMemory &memory) {
        tokens[lane * p.tokens.stride[0]] = with_dtype(p.logits.dtype, [&](auto type) {
            return choose<decltype(type)>(p, in, lane, threads, memory);
        });
    });
}
