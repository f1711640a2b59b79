// Attention in three rounds: store the keys and values, attend, and merge the steps' segments.
// A sequence's own length chooses its form, so its bits do not depend on its neighbours.
#include "prefill.h"
#include "steps.h"

// Where a sequence's share of each of these starts.
struct Starts {
    int64_t token, task, step, floats;
};

// A sequence's tokens, or with lists of blocks one token, as no two then see the same keys.
struct Member {
    Chunk chunk;
    Starts starts;
    int segment; // that of its Steps, or 0 for Prefill
};

// The last of `count` members whose share starts at or before `index`.
const Member &owner(const Member *members, int count, int64_t Starts::*share, int64_t index) {
    for (; count > 1; count -= count / 2)
        members += members[count / 2].starts.*share <= index ? count / 2 : 0;
    return *members;
}

void zero_padding(const Attention &call, const Sequence &tokens) {
    for (int token = tokens.begin; token < tokens.end; ++token) {
        const bool outside = token < tokens.start || token >= tokens.start + tokens.length;
        for (int head = 0; outside && head < call.p.heads; ++head)
            call.write(tokens.row, token, head, nullptr, 0, 0);
    }
}

mrt_status run(Cpu cpu, const AttentionParams &p, const void *q, const void *k, const void *v,
               const void *gate, const float *frequencies, const void *q_norm, const void *k_norm,
               const void *sinks, const int32_t *start_pos, const int32_t *page_table,
               const int32_t *blocks, const int32_t *offsets, const int32_t *lengths,
               const int32_t *slots, void *key_cache, void *value_cache, void *y) {
    const FlushSubnormals flush;
    const Attention call{p,      q,     k,          v,      gate,      frequencies, q_norm,
                         k_norm, sinks, page_table, blocks, key_cache, value_cache, y};
    int count = 0;
    double pairs = 0; // of a row and a key
    const auto add = [&](const Chunk &chunk, int segment, Member *members, Starts &next) {
        const int length = chunk.tokens.length;
        if (members)
            members[count] = {chunk, next, segment};
        ++count, next.token += length;
        if (!y)
            return;
        const Keys seen = visible_keys(p, chunk, length - 1);
        pairs += double(length) * p.heads * max(seen.end - seen.begin, 0);
        if (segment) {
            const Steps steps(call, chunk, segment, cpu.threads, nullptr);
            next.task += steps.tasks(), next.step += length, next.floats += steps.floats();
        } else {
            next.task += Prefill::tasks(p, chunk);
        }
    };
    const auto list = [&](Member *members) {
        Starts next = {};
        count = 0, pairs = 0;
        for (int n = 0; n < p.batch.sequences; ++n) {
            Chunk chunk = chunk_at(p, start_pos, offsets, lengths, slots, n, 0);
            if (members && y)
                zero_padding(call, chunk.tokens);
            const int length = chunk.tokens.length;
            const bool steps = p.stepping && length <= STEP_TOKENS;
            const int segment = steps ? STEP_SEGMENT : p.blocks.present ? WHOLE_LIST : 0;
            const int each = chunk.tokens.length = p.blocks.present ? 1 : length;
            for (int i = 0; i < length; i += each, ++chunk.start, ++chunk.tokens.start)
                add(chunk, segment, members, next);
        }
        return next;
    };

    const Starts all = list(nullptr);
    Member *members;
    float *memory;
    const auto carve = [&](Arena arena) {
        members = arena.take<Member>(count);
        memory = arena.take<float>(all.floats);
        return arena.size();
    };
    const int64_t spare = max(Steps::spare_floats(p), Prefill::spare_floats(p));
    const Workspace workspace(carve(Arena()), cpu.threads, sizeof(float) * spare);
    if (!workspace)
        return MRT_ERROR_ALLOCATION;
    carve(Arena(workspace.shared()));
    list(members);
    const auto steps_of = [&](const Member &member) {
        return Steps(call, member.chunk, member.segment, cpu.threads,
                     memory + member.starts.floats);
    };

    const double head_ns = 20 + 0.3 * p.dim;
    const double heads = 2.0 * all.token * p.kv_heads + double(all.step) * p.heads;
    parallel(cpu.threads_for(heads * head_ns / 2), all.token, [&](int64_t token, int) {
        const Member &member = owner(members, count, &Starts::token, token);
        const int i = int(token - member.starts.token);
        Rotation by;
        call.rotation_at(member.chunk.start + i, by);
        call.store_token(member.chunk, i, by);
        if (y && member.segment)
            steps_of(member).prepare(i, by);
    });

    parallel(cpu.threads_for(pairs * p.pitch / 25), all.task, [&](int64_t task, int thread) {
        const Member &member = owner(members, count, &Starts::task, task);
        float *const own = static_cast<float *>(workspace.of(thread));
        if (member.segment)
            steps_of(member).run(task - member.starts.task, own);
        else
            Prefill(call, member.chunk, task - member.starts.task, own).run();
    });

    parallel(cpu.threads_for(all.floats / 16.0), all.step * p.kv_heads, [&](int64_t part, int) {
        const int64_t step = part / p.kv_heads;
        const Member &member = owner(members, count, &Starts::step, step);
        steps_of(member).finish(int(step - member.starts.step), int(part % p.kv_heads));
    });
    return MRT_OK;
}
