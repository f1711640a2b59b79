/* An encoder is a stream. Kernels start as they are encoded, and an event ends each submission. */
#include "internal.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

/* The driver has no timed wait, so a wait polls: without a pause at first, and then sleeping for a
 * small share of the time that it has already taken. Even the shortest sleep takes about 0.1 ms, so
 * the first part outlasts a large model's token. */
enum { SPIN_NS = 20000000, SLEEP_SHARE = 32, MAX_SLEEP_NS = 1000000 };

typedef struct {
    CUevent events[MRT_MAX_IN_FLIGHT]; /* by ticket, in a ring */
    _Atomic uint64_t completed;
    _Atomic CUresult failure;
} cuda_encoder;

mrt_status cuda_encoder_create(mrt_encoder *encoder) {
    OUTSIDE_CAPTURE(encoder->device);
    cuda_encoder *state = encoder->state = calloc(1, sizeof *state);
    CUstream stream = NULL;
    CUresult result = state ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    CUDA_STEP(result, StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    encoder->native = stream;
    for (int i = 0; i < MRT_MAX_IN_FLIGHT; i++)
        CUDA_STEP(result, EventCreate, &state->events[i], CU_EVENT_DISABLE_TIMING);
    if (result != CUDA_SUCCESS && state)
        cuda_encoder_release(encoder);
    return cuda_status(result, MRT_ERROR_EXECUTION, "creating a stream");
}

void cuda_encoder_release(mrt_encoder *encoder) {
    OUTSIDE_CAPTURE(encoder->device);
    cuda_encoder *state = encoder->state;
    if (encoder->native) {
        /* Unsubmitted work has started too, and the caller is about to free what it uses. */
        cu.StreamSynchronize(encoder->native);
        cu.StreamDestroy(encoder->native);
    }
    for (int i = 0; i < MRT_MAX_IN_FLIGHT && state->events[i]; i++)
        cu.EventDestroy(state->events[i]);
    free(state);
}

mrt_status cuda_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches, size_t count) {
    return cuda_stream_dispatch(encoder->device, encoder->native, dispatches, count);
}

mrt_status cuda_submit(mrt_encoder *encoder, uint64_t ticket) {
    WITH_CONTEXT(encoder->device);
    cuda_encoder *state = encoder->state;
    return cuda_status(cu.EventRecord(state->events[ticket % MRT_MAX_IN_FLIGHT], encoder->native),
                       MRT_ERROR_EXECUTION, "queued work");
}

/* Advances `completed` as far as `goal`, a submitted ticket. Several threads may poll at once: an
 * event is reused only once its ticket counts as completed, and then the exchange below fails. */
static uint64_t poll(cuda_encoder *state, uint64_t goal) {
    uint64_t done;
    while ((done = atomic_load(&state->completed)) < goal) {
        const CUresult result = cu.EventQuery(state->events[(done + 1) % MRT_MAX_IN_FLIGHT]);
        if (result == CUDA_ERROR_NOT_READY)
            break;
        CUresult none = CUDA_SUCCESS;
        atomic_compare_exchange_strong(&state->failure, &none, result);
        atomic_compare_exchange_strong(&state->completed, &done, done + 1);
    }
    return atomic_load(&state->completed);
}

uint64_t cuda_completed(mrt_encoder *encoder) {
    cuda_encoder *state = encoder->state;
    const uint64_t submitted = __atomic_load_n(&encoder->submitted, __ATOMIC_ACQUIRE);
    if (atomic_load(&state->completed) >= submitted)
        return submitted;
    OUTSIDE_CAPTURE(encoder->device);
    return poll(state, submitted);
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

bool cuda_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms) {
    OUTSIDE_CAPTURE(encoder->device);
    const int64_t start = now_ns();
    while (poll(encoder->state, ticket) < ticket) {
        const int64_t waited = now_ns() - start, pause = waited / SLEEP_SHARE;
        if (waited >= (int64_t)timeout_ms * 1000000)
            return false;
        if (waited > SPIN_NS)
            nanosleep(&(struct timespec){0, pause < MAX_SLEEP_NS ? pause : MAX_SLEEP_NS}, NULL);
    }
    return true;
}

mrt_status cuda_take_failure(mrt_encoder *encoder) {
    cuda_encoder *state = encoder->state;
    return cuda_status(atomic_exchange(&state->failure, CUDA_SUCCESS), MRT_ERROR_EXECUTION,
                       "queued work");
}
