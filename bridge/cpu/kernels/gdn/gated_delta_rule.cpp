// The gated delta rule, on the caller's q, k, v and gates.
#include "delta_rule.h"
#include "gdn/params.h"

struct Call {
    const DeltaRuleParams &p;
    const void *q, *k, *v, *g, *beta;
    void *o;
};

class Source {
  public:
    static constexpr bool END_WRITES_SHARED = false;

    Source(const Call &call, const Team &team, Arena &) : call(call), p(call.p), team(team) {}

    void begin() const {}

    void load_keys(const Block &block, int first) const {
        load_key_rows(rows(call.k, p.k, team.key_head, first), block, block.k);
        if (block.outputs)
            load_key_rows(rows(call.q, p.q, team.key_head, first), block, block.q);
    }

    void load_gates(int first, int count, float *g, float *beta) const {
        load_team_gates(call.g, p.g, team, first, count, g);
        load_team_gates(call.beta, p.beta, team, first, count, beta);
    }

    void load_values(const Block &block, int first, int h) const {
        const Grid v = rows(call.v, p.v, team.head(h), first);
        load_rows(v, block.tokens, p.value_dim, block.v, block.value_pitch);
    }

    void store_outputs(const Block &block, int first, int h) const {
        const Grid o = rows(call.o, p.o, team.head(h), first);
        store_rows(o, block.tokens, p.value_dim, block.o, block.value_pitch);
    }

    void expect(Lookahead &ahead, int first, int count, int h) const {
        ahead.add(rows(call.v, p.v, team.head(h), first), count, p.value_dim);
        if (h == 0)
            ahead.add(rows(call.k, p.k, team.key_head, first), count, p.key_dim);
        if (p.outputs)
            ahead.add(rows(call.o, p.o, team.head(h), first), count, p.value_dim);
        if (p.outputs && h == team.size - 1)
            ahead.add(rows(call.q, p.q, team.key_head, first), count, p.key_dim);
    }

    void end() const {
        for (int h = 0; h < team.size && p.outputs; ++h)
            zero_unused(team.sequence, head_of(call.o, p.o, team.sequence.row, team.head(h)),
                        p.value_dim);
    }

  private:
    Grid rows(const void *data, const Operand &layout, int head, int first) const {
        return head_of(data, layout, team.sequence.row, head).at(team.sequence.start + first, 0);
    }

    void load_key_rows(const Grid &from, const Block &block, float *to) const {
        load_rows(from, block.tokens, p.key_dim, to, KEY_PITCH);
        if (p.qk_l2norm)
            normalize_rows(to, block.tokens, p.key_dim);
    }

    const Call &call;
    const DeltaRuleParams &p;
    const Team &team;
};

mrt_status run(Cpu cpu, const DeltaRuleParams &p, const void *q, const void *k, const void *v,
               const void *g, const void *beta, const float *state, float *state_out,
               const int *offsets, const int *lengths, const int *slots, const int *fresh,
               const int *keep, void *o) {
    const Sequences sequences(p.batch, offsets, lengths, slots, fresh, keep);
    return run_rule<Source>(cpu, Call{p, q, k, v, g, beta, o}, Rule(p, state, state_out), sequences,
                            p.batch.sequences);
}
