/* Graphs. The dispatches between two barriers form a stage, which waits for the stage before it. */
#include "internal.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <time.h>

/* Two stages that would need more edges than this are joined through one empty node. */
enum { MAX_DIRECT_EDGES = 16 };
enum { GATE_TIMEOUT_NS = 20000000 };

/* The driver does not let two threads use one graph at once. */
static CUresult enqueue(CUresult (*function)(CUgraphExec, CUstream), CUgraphExec graph,
                        CUstream stream) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    const CUresult result = function(graph, stream);
    pthread_mutex_unlock(&lock);
    return result;
}

static CUresult add_kernel(CUgraph graph, const mrt_dispatch *dispatch, const CUgraphNode *after,
                           size_t after_count, CUgraphNode *node) {
    cuda_arguments packed;
    cuda_pack(dispatch, &packed);
    const CUDA_KERNEL_NODE_PARAMS_v2 launch = {
        .func = packed.function,
        .gridDimX = dispatch->groups[0],
        .gridDimY = dispatch->groups[1],
        .gridDimZ = dispatch->groups[2],
        .blockDimX = dispatch->threads[0],
        .blockDimY = dispatch->threads[1],
        .blockDimZ = dispatch->threads[2],
        .kernelParams = packed.parameters,
    };
    return cu.GraphAddKernelNode(node, graph, after_count ? after : NULL, after_count, &launch);
}

static CUresult add_stages(CUgraph native, const mrt_graph *graph, CUgraphNode *nodes) {
    CUresult result = CUDA_SUCCESS;
    for (size_t previous = 0, start = 0, end; start < graph->count; previous = start, start = end) {
        for (end = start + 1; end < graph->count && !graph->dispatches[end].barrier;)
            end++;
        CUgraphNode join = NULL, *after = nodes + previous;
        size_t after_count = start - previous;
        const size_t width = end - start;
        if (after_count > 1 && width > 1 && after_count * width > MAX_DIRECT_EDGES) {
            CUDA_STEP(result, GraphAddEmptyNode, &join, native, after, after_count);
            after = &join;
            after_count = 1;
        }
        for (size_t i = start; i < end && result == CUDA_SUCCESS; i++)
            result = add_kernel(native, &graph->dispatches[i], after, after_count, &nodes[i]);
    }
    return result;
}

mrt_status cuda_graph_create(mrt_graph *graph) {
    OUTSIDE_CAPTURE(graph->device);
    CUgraph native = NULL;
    CUgraphExec executable = NULL;
    CUgraphNode *nodes = calloc(graph->count, sizeof *nodes);
    CUresult result = nodes ? cu.GraphCreate(&native, 0) : CUDA_ERROR_OUT_OF_MEMORY;
    if (result == CUDA_SUCCESS) {
        result = add_stages(native, graph, nodes);
        CUDA_STEP(result, GraphInstantiateWithFlags, &executable, native, 0);
        cu.GraphDestroy(native);
    }
    free(nodes);
    graph->state = executable;
    return cuda_status(result, MRT_ERROR_EXECUTION, "building a graph");
}

void cuda_graph_release(mrt_graph *graph) {
    OUTSIDE_CAPTURE(graph->device);
    cu.GraphExecDestroy(graph->state);
}

mrt_status cuda_graph_launch(mrt_encoder *encoder, const mrt_graph *graph) {
    WITH_CONTEXT(graph->device);
    return cuda_status(enqueue(cu.GraphLaunch, graph->state, encoder->native), MRT_ERROR_EXECUTION,
                       "replaying a graph");
}

/* Holds a stream until the semaphore is posted. It gives up after a while, since a profiler or a
 * full queue can make the launches behind it wait for it. */
static void hold_stream(void *gate) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += GATE_TIMEOUT_NS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    while (sem_timedwait(gate, &deadline) != 0 && errno == EINTR) {
    }
}

/* The stream is held until all is queued, so that the events miss the host's launch latency. */
static CUresult run_between(CUgraphExec graph, CUstream stream, CUevent start, CUevent end) {
    sem_t gate;
    sem_init(&gate, 0, 0);
    CUresult result = enqueue(cu.GraphUpload, graph, stream);
    CUDA_STEP(result, LaunchHostFunc, stream, hold_stream, &gate);
    CUDA_STEP(result, EventRecord, start, stream);
    if (result == CUDA_SUCCESS)
        result = enqueue(cu.GraphLaunch, graph, stream);
    CUDA_STEP(result, EventRecord, end, stream);
    sem_post(&gate);
    const CUresult finished = cu.StreamSynchronize(stream);
    sem_destroy(&gate);
    return result == CUDA_SUCCESS ? finished : result;
}

mrt_status cuda_graph_time(const mrt_graph *graph, double *seconds) {
    OUTSIDE_CAPTURE(graph->device);
    CUstream stream = NULL;
    CUevent events[2] = {NULL, NULL};
    float milliseconds = 0;
    CUresult result = cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    for (int i = 0; i < 2; i++)
        CUDA_STEP(result, EventCreate, &events[i], CU_EVENT_DEFAULT);
    if (result == CUDA_SUCCESS)
        result = run_between(graph->state, stream, events[0], events[1]);
    if (CUDA_STEP(result, EventElapsedTime, &milliseconds, events[0], events[1]) == CUDA_SUCCESS)
        *seconds = milliseconds * 1e-3;
    for (int i = 0; i < 2 && events[i]; i++)
        cu.EventDestroy(events[i]);
    if (stream)
        cu.StreamDestroy(stream);
    return cuda_status(result, MRT_ERROR_EXECUTION, "timing a graph");
}
