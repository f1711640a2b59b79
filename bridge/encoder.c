/* Encoders and graphs: checks a whole list of dispatches before a back end sees any of it. */
#include "handles.h"

#include <string.h>

static const char *argument_fault(const mrt_device *device, const mrt_argument *argument) {
    if (argument->bytes)
        return argument->size && argument->size <= MRT_MAX_BYTES ? NULL
                                                                 : "must be 1 to 4096 bytes long";
    if (!argument->buffer)
        return argument->offset &&device->info.kind == MRT_METAL ? "is a raw address" : NULL;
    if (argument->buffer->device != device)
        return "is a buffer of another device";
    return argument->offset < argument->buffer->size ? NULL : "has an offset past its buffer's end";
}

static mrt_status check_dispatch(const mrt_device *device, const mrt_dispatch *dispatch) {
    const mrt_pipeline *pipeline = dispatch->pipeline;
    REQUIRE(pipeline && pipeline->device == device);
    REQUIRE(dispatch->argument_count <= MRT_MAX_ARGUMENTS);
    REQUIRE(dispatch->arguments || dispatch->argument_count == 0);
    for (uint32_t i = 0; i < dispatch->argument_count; i++) {
        const char *fault = argument_fault(device, &dispatch->arguments[i]);
        if (fault)
            return mrt_backend_fail(MRT_ERROR_ARGUMENT, "%s: argument %u %s", pipeline->name, i,
                                    fault);
    }
    if (device->info.kind != MRT_CPU) {
        const uint32_t *groups = dispatch->groups, *threads = dispatch->threads;
        REQUIRE(groups[0] > 0 && groups[1] > 0 && groups[2] > 0);
        /* Metal drops such a dispatch without a word (ml-explore/mlx#4018). */
        const double count = (double)threads[0] * threads[1] * threads[2];
        if (count < 1 || count > pipeline->max_threads)
            return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                    "%s: threads must be 1 to %u per group for this pipeline, "
                                    "got %.0f",
                                    pipeline->name, pipeline->max_threads, count);
    }
    return device->backend->dispatch_check ? device->backend->dispatch_check(dispatch) : MRT_OK;
}

static mrt_status check_dispatches(const mrt_device *device, const mrt_dispatch *dispatches,
                                   size_t count) {
    REQUIRE(dispatches || count == 0);
    TRY(mrt_usable(device));
    for (size_t i = 0; i < count; i++)
        TRY(check_dispatch(device, &dispatches[i]));
    return MRT_OK;
}

mrt_status mrt_encoder_create(mrt_device *device, mrt_encoder **encoder) {
    REQUIRE(device && encoder);
    TRY(mrt_usable(device));
    mrt_encoder *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (mrt_encoder){.device = device};
    if (device->backend->encoder_create)
        TRY(created(device->backend->encoder_create(made), made));
    *encoder = made;
    return MRT_OK;
}

static uint64_t submitted(const mrt_encoder *encoder) {
    return __atomic_load_n(&encoder->submitted, __ATOMIC_ACQUIRE);
}

static void finish(mrt_encoder *encoder, uint64_t ticket) {
    while (mrt_encoder_completed(encoder) < ticket)
        encoder->device->backend->wait(encoder, ticket, 1000);
}

void mrt_encoder_release(mrt_encoder *encoder) {
    if (encoder && !mrt_inherited(encoder->device) && encoder->device->backend->encoder_release) {
        finish(encoder, submitted(encoder));
        encoder->device->backend->encoder_release(encoder);
    }
    free(encoder);
}

void *mrt_encoder_native(const mrt_encoder *encoder) {
    return encoder ? encoder->native : NULL;
}

mrt_status mrt_encoder_dispatch(mrt_encoder *encoder, const mrt_dispatch *dispatches,
                                size_t count) {
    REQUIRE(encoder != NULL);
    TRY(check_dispatches(encoder->device, dispatches, count));
    return count ? encoder->device->backend->dispatch(encoder, dispatches, count) : MRT_OK;
}

mrt_status mrt_encoder_submit(mrt_encoder *encoder, uint64_t *ticket) {
    REQUIRE(encoder && ticket);
    TRY(mrt_usable(encoder->device));
    if (encoder->device->backend->submit) {
        const uint64_t next = submitted(encoder) + 1;
        if (next > MRT_MAX_IN_FLIGHT)
            finish(encoder, next - MRT_MAX_IN_FLIGHT);
        TRY(encoder->device->backend->submit(encoder, next));
    }
    *ticket = __atomic_add_fetch(&encoder->submitted, 1, __ATOMIC_ACQ_REL);
    return MRT_OK;
}

uint64_t mrt_encoder_completed(mrt_encoder *encoder) {
    if (!encoder)
        return 0;
    if (mrt_inherited(encoder->device) || !encoder->device->backend->completed)
        return submitted(encoder);
    return encoder->device->backend->completed(encoder);
}

mrt_status mrt_encoder_wait(mrt_encoder *encoder, uint64_t ticket, uint32_t timeout_ms) {
    REQUIRE(encoder && ticket <= submitted(encoder));
    TRY(mrt_usable(encoder->device));
    const mrt_backend *backend = encoder->device->backend;
    if (!backend->wait)
        return MRT_OK;
    if (backend->completed(encoder) < ticket && !backend->wait(encoder, ticket, timeout_ms))
        return mrt_backend_fail(MRT_TIMEOUT, "the submission is still running");
    return backend->take_failure(encoder);
}

static size_t padded(size_t size) {
    return (size + 15) & ~(size_t)15;
}

/* One allocation holds the dispatches, each followed in turn by its arguments and their bytes. */
static mrt_dispatch *copy_dispatches(const mrt_dispatch *dispatches, size_t count) {
    size_t size = padded(count * sizeof *dispatches);
    for (size_t i = 0; i < count; i++) {
        size += dispatches[i].argument_count * sizeof(mrt_argument);
        for (uint32_t j = 0; j < dispatches[i].argument_count; j++)
            size += dispatches[i].arguments[j].bytes ? padded(dispatches[i].arguments[j].size) : 0;
    }
    mrt_dispatch *copy = malloc(size + 1);
    if (!copy)
        return NULL;
    char *next = (char *)copy + padded(count * sizeof *dispatches);
    for (size_t i = 0; i < count; i++) {
        mrt_argument *arguments = (mrt_argument *)next;
        next += dispatches[i].argument_count * sizeof *arguments;
        for (uint32_t j = 0; j < dispatches[i].argument_count; j++) {
            arguments[j] = dispatches[i].arguments[j];
            if (arguments[j].bytes) {
                arguments[j].bytes = memcpy(next, arguments[j].bytes, arguments[j].size);
                next += padded(arguments[j].size);
            }
        }
        copy[i] = dispatches[i];
        copy[i].arguments = arguments;
        copy[i].barrier |= i == 0;
    }
    return copy;
}

mrt_status mrt_graph_create(mrt_device *device, const mrt_dispatch *dispatches, size_t count,
                            mrt_graph **graph) {
    REQUIRE(device && graph);
    TRY(check_dispatches(device, dispatches, count));
    mrt_graph *made = malloc(sizeof *made);
    if (!made)
        return out_of_memory();
    *made = (mrt_graph){device, copy_dispatches(dispatches, count), count, NULL};
    mrt_status status = made->dispatches ? MRT_OK : out_of_memory();
    if (status == MRT_OK && count && device->backend->graph_create)
        status = device->backend->graph_create(made);
    if (status != MRT_OK)
        free(made->dispatches);
    TRY(created(status, made));
    *graph = made;
    return MRT_OK;
}

void mrt_graph_release(mrt_graph *graph) {
    if (!graph)
        return;
    if (graph->count && !mrt_inherited(graph->device) && graph->device->backend->graph_release)
        graph->device->backend->graph_release(graph);
    free(graph->dispatches);
    free(graph);
}

mrt_status mrt_encoder_replay(mrt_encoder *encoder, const mrt_graph *graph, uint64_t *ticket) {
    REQUIRE(encoder && graph && ticket && graph->device == encoder->device);
    TRY(mrt_usable(encoder->device));
    const mrt_backend *backend = encoder->device->backend;
    if (graph->count)
        TRY(backend->graph_launch ? backend->graph_launch(encoder, graph)
                                  : backend->dispatch(encoder, graph->dispatches, graph->count));
    return mrt_encoder_submit(encoder, ticket);
}

mrt_status mrt_graph_time(const mrt_graph *graph, double *seconds) {
    REQUIRE(graph && seconds);
    TRY(mrt_usable(graph->device));
    if (graph->count)
        return graph->device->backend->graph_time(graph, seconds);
    *seconds = 0;
    return MRT_OK;
}

mrt_status mrt_stream_dispatch(mrt_device *device, void *stream, const mrt_dispatch *dispatches,
                               size_t count) {
    REQUIRE(device &&device->backend->stream_dispatch);
    TRY(check_dispatches(device, dispatches, count));
    return count ? device->backend->stream_dispatch(device, stream, dispatches, count) : MRT_OK;
}
