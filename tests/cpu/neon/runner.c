/* Runs plans on libmetalrt's CPU device, for host.py at the other end of stdin and stdout.
 *
 * A number is a uint64, and a text is its length and then its bytes. The runner first writes the
 * name of its instruction set, and then answers requests:
 *
 *   request:  arrays, each (address modulo 16, text); dispatches, each (kernel name, parameter
 *             bytes, pointers, each (array + 1, or 0 for none; byte offset))
 *   reply:    an error message, empty on success; each array's text
 */
#include "metalrt.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct array {
    char *mapping, *data;
    size_t mapped, size;
} array;

static void require(int condition, const char *action) {
    if (!condition) {
        fprintf(stderr, "runner: could not %s\n", action);
        exit(1);
    }
}

static void receive(void *data, size_t size) {
    require(fread(data, 1, size, stdin) == size, "read a request");
}

static uint64_t receive_number(void) {
    uint64_t number;
    receive(&number, sizeof number);
    return number;
}

static size_t receive_text(char *text, size_t capacity) {
    const size_t size = receive_number();
    require(size < capacity, "hold a text");
    receive(text, size);
    text[size] = 0;
    return size;
}

static void send_text(const char *text, uint64_t size) {
    require(fwrite(&size, sizeof size, 1, stdout) == 1 && fwrite(text, 1, size, stdout) == size,
            "write a reply");
}

/* The array ends within 15 bytes of a page that faults, to catch a vector that overruns it. */
static array receive_array(void) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE);
    const size_t misalignment = receive_number();
    array a = {.size = receive_number()};
    const size_t padded = (misalignment + a.size + 15) / 16 * 16;
    const size_t usable = (padded + page - 1) / page * page;
    a.mapped = usable + 2 * page;
    a.mapping = mmap(NULL, a.mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(a.mapping != MAP_FAILED, "map an array");
    require(!usable || !mprotect(a.mapping + page, usable, PROT_READ | PROT_WRITE), "open it");
    a.data = a.mapping + page + usable - padded + misalignment;
    receive(a.data, a.size);
    return a;
}

/* Reads one dispatch, and runs it unless an earlier one has failed. */
static mrt_status run_dispatch(mrt_device *device, const array *arrays, mrt_status status) {
    char name[128], params[MRT_MAX_BYTES + 1];
    receive_text(name, sizeof name);
    mrt_argument arguments[MRT_MAX_ARGUMENTS] = {{.bytes = params}};
    arguments[0].size = receive_text(params, sizeof params);
    const uint64_t pointers = receive_number();
    require(pointers < MRT_MAX_ARGUMENTS, "hold the pointers");
    for (uint64_t i = 1; i <= pointers; i++) {
        const uint64_t which = receive_number(), offset = receive_number();
        arguments[i].offset = which ? (uintptr_t)arrays[which - 1].data + offset : 0;
    }

    mrt_pipeline *pipeline = NULL;
    if (status == MRT_OK)
        status = mrt_pipeline_create(device, NULL, 0, name, &pipeline);
    const mrt_dispatch dispatch = {pipeline, arguments, pointers + 1, 1, {1, 1, 1}, {1, 1, 1}};
    if (status == MRT_OK)
        status = mrt_stream_dispatch(device, NULL, &dispatch, 1);
    mrt_pipeline_release(pipeline);
    return status;
}

static void answer(mrt_device *device, uint64_t count) {
    array *arrays = calloc(count + 1, sizeof *arrays);
    require(arrays != NULL, "list the arrays");
    for (uint64_t i = 0; i < count; i++)
        arrays[i] = receive_array();
    mrt_status status = MRT_OK;
    for (uint64_t left = receive_number(); left > 0; left--)
        status = run_dispatch(device, arrays, status);

    const char *message = status == MRT_OK ? "" : mrt_last_error();
    send_text(message, strlen(message));
    for (uint64_t i = 0; i < count; i++) {
        send_text(arrays[i].data, arrays[i].size);
        munmap(arrays[i].mapping, arrays[i].mapped);
    }
    free(arrays);
}

int main(void) {
    mrt_device *device;
    require(mrt_device_open(MRT_CPU, 0, &device) == MRT_OK, "open the CPU device");
    const char *instructions = mrt_device_describe(device)->architecture;
    send_text(instructions, strlen(instructions));
    uint64_t count;
    while (fflush(stdout) == 0 && fread(&count, sizeof count, 1, stdin) == 1)
        answer(device, count);
    mrt_device_release(device);
    return 0;
}
