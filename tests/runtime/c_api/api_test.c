/* Drives libmetalrt through metalrt.h on the device named by the argument: cpu, metal or cuda. */
#include <metalrt.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/params.h" /* the parameters of the CPU's built-in copy kernel */

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == MRT_OK)
#define REFUSED(call, status, words) CHECK((call) == (status) && strstr(mrt_last_error(), words))

enum { WORDS = 1000, BYTES = WORDS * 4, THREADS = 64, PAGE = 16384, PATIENCE_MS = 60000 };

static const char METAL_COPY[] =
    "#include <metal_stdlib>\n"
    "using namespace metal;\n"
    "kernel void strided_copy(constant uint &count [[buffer(0)]],\n"
    "                         const device uint *source [[buffer(1)]],\n"
    "                         device uint *target [[buffer(2)]],\n"
    "                         uint i [[thread_position_in_grid]]) {\n"
    "    if (i < count)\n"
    "        target[i] = source[i];\n"
    "}\n";

static const char CUDA_COPY[] =
    ".version 7.0\n.target sm_75\n.address_size 64\n"
    ".visible .entry strided_copy(.param .u32 count, .param .u64 source, .param .u64 target) {\n"
    "    .reg .u32 group, size, index, n, word; .reg .u64 i, from, to; .reg .pred past;\n"
    "    mov.u32 group, %ctaid.x; mov.u32 size, %ntid.x; mov.u32 index, %tid.x;\n"
    "    mad.lo.u32 index, group, size, index; cvt.u64.u32 i, index;\n"
    "    ld.param.u32 n, [count]; setp.ge.u32 past, index, n; @past ret;\n"
    "    ld.param.u64 from, [source]; mad.lo.u64 from, i, 4, from; ld.u32 word, [from];\n"
    "    ld.param.u64 to, [target]; mad.lo.u64 to, i, 4, to; st.u32 [to], word;\n"
    "    ret;\n"
    "}\n";

static mrt_kind kind;
static mrt_device *device;
static mrt_pipeline *pipeline;
static mrt_encoder *encoder;
static mrt_buffer *source, *middle, *target;

static void fail(int line, const char *condition) {
    fprintf(stderr, "line %d: %s (last error: %s)\n", line, condition, mrt_last_error());
    exit(EXIT_FAILURE);
}

/* What a dispatch points to. */
typedef struct {
    struct CopyParams params;
    mrt_argument arguments[3];
} Copy;

static mrt_dispatch copy(Copy *storage, const mrt_buffer *from, const mrt_buffer *to) {
    /* The GPU kernels above read only the low half of its first field. */
    const size_t size = sizeof storage->params;
    *storage = (Copy){
        {.count = WORDS, .shape = {WORDS}, .source_stride = {1}, .target_stride = {1}},
        {{.bytes = &storage->params, .size = size}, {.buffer = from}, {.buffer = to}},
    };
    storage->params.axes = 1;
    storage->params.unit = 4;
    return (mrt_dispatch){pipeline, storage->arguments,          3,
                          1,        {WORDS / THREADS + 1, 1, 1}, {THREADS, 1, 1}};
}

static void queue_copy(const mrt_buffer *from, const mrt_buffer *to) {
    Copy storage;
    const mrt_dispatch dispatch = copy(&storage, from, to);
    OK(mrt_encoder_dispatch(encoder, &dispatch, 1));
    memset(&storage, 0, sizeof storage); /* the library has its own copy */
}

static uint64_t submit(void) {
    uint64_t ticket;
    OK(mrt_encoder_submit(encoder, &ticket));
    return ticket;
}

static void finish(void) {
    OK(mrt_encoder_wait(encoder, submit(), PATIENCE_MS));
}

static void fill(const mrt_buffer *buffer, uint32_t first) {
    uint32_t *words = mrt_buffer_contents(buffer);
    for (uint32_t i = 0; i < WORDS; i++)
        words[i] = first + i;
}

static int holds(const mrt_buffer *buffer, uint32_t first) {
    const uint32_t *words = mrt_buffer_contents(buffer);
    for (uint32_t i = 0; i < WORDS; i++)
        if (words[i] != first + i)
            return 0;
    return 1;
}

static void test_facts(void) {
    const mrt_device_info *info = mrt_device_describe(device);
    CHECK(info->kind == kind && info->name[0] && info->architecture[0] && info->memory_bytes);
    CHECK(mrt_device_available(device) > 0 && mrt_device_available(device) <= info->memory_bytes);
    CHECK((uintptr_t)mrt_buffer_contents(source) % 64 == 0 && !mrt_buffer_contents(middle));
    const uint64_t a = mrt_buffer_address(source), b = mrt_buffer_address(middle);
    CHECK(a + BYTES <= b || b + BYTES <= a);
    CHECK((mrt_encoder_native(encoder) != NULL) == (kind != MRT_CPU));
}

static void test_a_barrier_orders_dispatches(void) {
    fill(source, 100);
    queue_copy(source, middle);
    queue_copy(middle, target);
    finish();
    CHECK(holds(target, 100));
}

static void test_batches_run_in_order(void) {
    fill(source, 200);
    queue_copy(source, middle);
    const uint64_t first = submit();
    submit();
    queue_copy(middle, target);
    CHECK(submit() == first + 2);
    const uint64_t empty = submit();
    OK(mrt_encoder_wait(encoder, empty, PATIENCE_MS));
    CHECK(holds(target, 200) && mrt_encoder_completed(encoder) == empty);
}

static void test_work_in_flight_is_bounded(void) {
    for (int i = 0; i < 3 * MRT_MAX_IN_FLIGHT; i++) {
        queue_copy(source, middle);
        const uint64_t ticket = submit();
        CHECK(ticket - mrt_encoder_completed(encoder) <= MRT_MAX_IN_FLIGHT);
    }
    finish();
}

static void test_a_graph_reads_its_buffers_anew(void) {
    Copy storage[2];
    const mrt_dispatch steps[] = {copy(&storage[0], source, middle),
                                  copy(&storage[1], middle, target)};
    mrt_graph *graph;
    OK(mrt_graph_create(device, steps, 2, &graph));
    memset(storage, 0, sizeof storage);
    for (uint32_t first = 300; first < 303; first++) {
        uint64_t ticket;
        fill(source, first);
        OK(mrt_encoder_replay(encoder, graph, &ticket));
        OK(mrt_encoder_wait(encoder, ticket, PATIENCE_MS));
        CHECK(holds(target, first));
    }
    double seconds = -1;
    fill(source, 400);
    OK(mrt_graph_time(graph, &seconds));
    CHECK(holds(target, 400) && seconds >= 0);
    mrt_graph_release(graph);
}

static void test_borrowed_memory(void) {
    mrt_buffer *alias;
    OK(mrt_buffer_wrap(device, MRT_NATIVE_HANDLE, mrt_buffer_native(middle), BYTES, &alias));
    CHECK(mrt_buffer_address(alias) == mrt_buffer_address(middle));
    fill(source, 500);
    queue_copy(source, alias);
    queue_copy(middle, target);
    finish();
    CHECK(holds(target, 500));
    mrt_buffer_release(alias);
    if (kind == MRT_CUDA)
        return; /* which wants page-locked memory */

    char *page = aligned_alloc(PAGE, PAGE);
    if (kind == MRT_METAL)
        REFUSED(mrt_buffer_wrap(device, MRT_HOST_POINTER, page + 64, BYTES, &alias),
                MRT_ERROR_ARGUMENT, "pages");
    OK(mrt_buffer_wrap(device, MRT_HOST_POINTER, page, PAGE, &alias));
    queue_copy(source, alias);
    finish();
    CHECK(mrt_buffer_contents(alias) == page && holds(alias, 500));
    mrt_buffer_release(alias);
    free(page);
}

static void test_a_bad_list_queues_nothing(void) {
    Copy storage[2];
    mrt_dispatch steps[] = {copy(&storage[0], source, target), copy(&storage[1], source, middle)};
    fill(source, 600);
    fill(target, 700);
    storage[1].arguments[2].offset = BYTES;
    REFUSED(mrt_encoder_dispatch(encoder, steps, 2), MRT_ERROR_ARGUMENT, "argument 2");
    if (kind != MRT_CPU) {
        storage[1].arguments[2].offset = 0;
        steps[1].argument_count = 2;
        REFUSED(mrt_encoder_dispatch(encoder, steps, 2), MRT_ERROR_ARGUMENT, "takes 3 arguments");
        steps[1].argument_count = 3;
        steps[1].threads[0] = mrt_pipeline_max_threads(pipeline) + 1;
        REFUSED(mrt_encoder_dispatch(encoder, steps, 2), MRT_ERROR_ARGUMENT, "threads");
    }
    finish();
    CHECK(holds(target, 700));
}

static void test_failures_are_explained(void) {
    mrt_buffer *buffer = NULL;
    mrt_pipeline *other = NULL;
    mrt_device *absent = NULL;
    REFUSED(mrt_buffer_create(device, 0, MRT_SHARED, &buffer), MRT_ERROR_ARGUMENT, "size");
    REFUSED(mrt_buffer_create(device, SIZE_MAX, MRT_SHARED, &buffer), MRT_ERROR_ALLOCATION,
            "limit");
    CHECK(mrt_pipeline_create(device, "nonsense", 8, "absent", &other) == MRT_ERROR_COMPILE);
    CHECK(mrt_device_open(kind, 1000, &absent) == MRT_ERROR_NO_DEVICE);
    REFUSED(mrt_encoder_wait(encoder, UINT64_MAX, 0), MRT_ERROR_ARGUMENT, "ticket");
    CHECK(!buffer && !other && !absent);
    mrt_buffer_release(NULL);
}

static void test_release_finishes_submitted_work(void) {
    fill(source, 800);
    queue_copy(source, target);
    submit();
    queue_copy(source, middle); /* left open */
    mrt_encoder_release(encoder);
    CHECK(holds(target, 800));
}

int main(int count, char **words) {
    CHECK(count == 2);
    kind = !strcmp(words[1], "metal") ? MRT_METAL : !strcmp(words[1], "cuda") ? MRT_CUDA : MRT_CPU;
    OK(mrt_device_open(kind, 0, &device));
    const char *code = kind == MRT_CUDA ? CUDA_COPY : METAL_COPY;
    OK(mrt_pipeline_create(device, code, strlen(code), "strided_copy", &pipeline));
    OK(mrt_encoder_create(device, &encoder));
    OK(mrt_buffer_create(device, BYTES, MRT_SHARED, &source));
    OK(mrt_buffer_create(device, BYTES, MRT_PRIVATE, &middle));
    OK(mrt_buffer_create(device, BYTES, MRT_SHARED, &target));

    test_facts();
    test_a_barrier_orders_dispatches();
    test_batches_run_in_order();
    test_work_in_flight_is_bounded();
    test_a_graph_reads_its_buffers_anew();
    test_borrowed_memory();
    test_a_bad_list_queues_nothing();
    test_failures_are_explained();
    test_release_finishes_submitted_work();

    mrt_buffer_release(target);
    mrt_buffer_release(middle);
    mrt_buffer_release(source);
    mrt_pipeline_release(pipeline);
    mrt_device_release(device);
    return EXIT_SUCCESS;
}
