/* Private storage is device memory. Shared storage is page-locked host memory, mapped for the GPU.
 */
#include "internal.h"

#include <unistd.h>

typedef struct {
    unsigned type; /* 0 if CUDA does not know the address */
    CUdeviceptr device;
    void *host;
    int ordinal;
} location;

static void set_address(mrt_buffer *buffer, CUdeviceptr address) {
    buffer->address = address;
    buffer->native = (void *)(uintptr_t)address;
}

static CUresult allocate_shared(mrt_buffer *buffer, CUdeviceptr *address) {
    /* Locking pages is slow, so the driver would take long to find this out. */
    if (buffer->size / (size_t)sysconf(_SC_PAGESIZE) >= (size_t)sysconf(_SC_PHYS_PAGES))
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = cu.MemHostAlloc(&buffer->contents, buffer->size, CU_MEMHOSTALLOC_DEVICEMAP);
    if (result == CUDA_SUCCESS &&
        CUDA_STEP(result, MemHostGetDevicePointer, address, buffer->contents, 0) != CUDA_SUCCESS)
        cu.MemFreeHost(buffer->contents);
    return result;
}

mrt_status cuda_buffer_create(mrt_buffer *buffer, mrt_storage storage) {
    OUTSIDE_CAPTURE(buffer->device);
    CUdeviceptr address = 0;
    const CUresult result = storage == MRT_SHARED ? allocate_shared(buffer, &address)
                                                  : cu.MemAlloc(&address, buffer->size);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        return mrt_backend_fail(MRT_ERROR_ALLOCATION, "%s has no room for %zu bytes of %s storage",
                                buffer->device->info.name, buffer->size,
                                storage == MRT_SHARED ? "shared" : "private");
    set_address(buffer, address);
    return cuda_status(result, MRT_ERROR_EXECUTION, "allocating a buffer");
}

static location locate(CUdeviceptr address) {
    location found = {0};
    unsigned keys[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                       CU_POINTER_ATTRIBUTE_HOST_POINTER, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void *values[] = {&found.type, &found.device, &found.host, &found.ordinal};
    if (cu.PointerGetAttributes(sizeof keys / sizeof *keys, keys, values, address) != CUDA_SUCCESS)
        found.type = 0;
    return found;
}

mrt_status cuda_buffer_wrap(mrt_buffer *buffer, mrt_origin origin, void *memory) {
    OUTSIDE_CAPTURE(buffer->device);
    const cuda_device *device = buffer->device->state;
    const location first = locate((uintptr_t)memory);
    const location last = locate((uintptr_t)memory + buffer->size - 1);
    const bool reachable = first.type && first.device && last.type == first.type;
    const bool on_host = first.type == CU_MEMORYTYPE_HOST;
    if (origin == MRT_HOST_POINTER && !(reachable && on_host))
        return mrt_backend_fail(MRT_ERROR_ARGUMENT,
                                "an NVIDIA GPU can share host memory only if it is page-locked");
    if (!reachable || (!on_host && first.ordinal != device->ordinal))
        return mrt_backend_fail(MRT_ERROR_ARGUMENT, "the memory is not on CUDA device %d",
                                device->ordinal);
    buffer->contents = on_host ? first.host : NULL;
    set_address(buffer, first.device);
    return MRT_OK;
}

void cuda_buffer_release(mrt_buffer *buffer) {
    if (buffer->borrowed)
        return;
    OUTSIDE_CAPTURE(buffer->device);
    if (buffer->contents)
        cu.MemFreeHost(buffer->contents);
    else
        cu.MemFree(buffer->address);
}
