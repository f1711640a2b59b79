// The delta rule, token by token. A step projects the state on k and q, and then updates it:
//
//     delta = beta (v - decay S^T k);   o = scale (decay S^T q + (k . q) delta)
//     S = decay S + k delta^T
//
// The projection mostly waits for memory and the update for stores, so each update is put off, and
// made in one sweep with the next projection, whether that is of the same head or of another.
//
// Every sum runs in an order set by K and the state's layout alone. So decoding, verifying and
// committing give the same bits, however the tokens are divided among calls and threads.
#pragma once

#include "block.h"
#include "sweep.h"

// Whether lines must run along K. An axis of length 1 has stride 0, and will do as the inner one.
inline bool has_keys_inner(const Operand &state, int value_dim) {
    return state.stride[3] != 1 && value_dim != 1;
}

// `head` has a row for each key.
inline Lines lines_of(const Grid &head, bool keys_inner) {
    return {reinterpret_cast<float *>(head.data), keys_inner ? head.column : head.row};
}

// One thread's steps. A state may be read or written by other means only after `finish`.
class Stepper {
  public:
    Stepper(Arena &arena, int key_dim, int value_dim, bool keys_inner) : keys_inner(keys_inner) {
        s.key_dim = key_dim;
        s.value_dim = value_dim;
        s.update_k = arena.take<float>(MAX_KEY_DIM);
        s.delta = arena.take<float>(value_dim + LANES);
        s.with_k = arena.take<float>(value_dim + LANES);
        s.with_q = arena.take<float>(value_dim + LANES);
    }

    // Takes token t from state `from`, and leaves the new state in `to` unless that is null.
    void step(const Block &b, int t, Lines from, Lines to) {
        s.k = b.k + t * KEY_PITCH;
        s.q = b.q + t * KEY_PITCH;
        s.next = from;
        if (!started)
            clear_sums();
        const float overlap = dot(s.k, s.q, s.key_dim), decay = b.decay[t], beta = b.beta[t];
        project();

        const float *v = b.v + t * b.value_pitch;
        float *o = b.o + t * b.value_pitch, *deltas = s.delta, *with_k = s.with_k,
              *with_q = s.with_q;
        const float scale = b.scale;
        for (int c = 0, end = s.value_dim; c < end; c += LANES) {
            const F32 delta = mul_add(load(with_k + c), -decay, load(v + c)) * beta;
            store(deltas + c, delta);
            store(o + c, mul_add(delta, overlap, load(with_q + c) * decay) * scale);
            store(with_k + c, F32{});
            store(with_q + c, F32{});
        }
        __builtin_memcpy(s.update_k, s.k, round_up(s.key_dim, LANES) * sizeof(float));
        s.from = from;
        s.to = to;
        s.decay = decay;
    }

    void finish() {
        s.k = s.q = s.update_k; // unused
        if (s.to.data)
            run<Work::UPDATE>();
        s.to.data = nullptr;
    }

  private:
    // While a head takes several tokens, memory is idle: these sweeps fetch what follows the head.
    static constexpr int FETCHING_SWEEPS = 4;
    static constexpr int USUAL_DIM = 128;

    template <Work WORK>
    void run() {
        if constexpr (WORK == Work::BOTH || WORK == Work::CHAINED) {
            if (s.key_dim == USUAL_DIM && s.value_dim == USUAL_DIM && s.from.pitch == USUAL_DIM &&
                s.to.pitch == USUAL_DIM)
                return keys_inner ? sweep<WORK, true, USUAL_DIM>(s)
                                  : sweep<WORK, false, USUAL_DIM>(s);
        }
        keys_inner ? sweep<WORK, true>(s) : sweep<WORK, false>(s);
    }

    // Each step leaves them zero for the next.
    void clear_sums() {
        __builtin_memset(s.with_k, 0, round_up(s.value_dim, LANES) * sizeof(float));
        __builtin_memset(s.with_q, 0, round_up(s.value_dim, LANES) * sizeof(float));
        started = true;
    }

    void project() {
        if (s.to.data == s.next.data) {
            const int bytes = GROUP_LINES * FETCH_FLOATS * sizeof(float);
            s.idle_step = chained++ < FETCHING_SWEEPS ? bytes / FETCHING_SWEEPS : 0;
            return run<Work::CHAINED>();
        }
        chained = 0;
        const int64_t lines = keys_inner ? s.value_dim : s.key_dim;
        s.idle_fetch = uintptr_t(s.next.data) + lines * s.next.pitch * sizeof(float);
        if (s.to.data && s.from.pitch == s.next.pitch && s.to.pitch == s.next.pitch)
            return run<Work::BOTH>();
        if (s.to.data)
            run<Work::UPDATE>();
        run<Work::PROJECT>();
    }

    Sweep s = {};
    bool keys_inner, started = false;
    int64_t chained = 0; // sweeps since the head changed
};
