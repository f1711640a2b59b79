/* The part of the CUDA driver API that the back end calls. It is declared here and loaded at run
 * time, so that building needs no CUDA. */
#ifndef METALRT_CUDA_DRIVER_H
#define METALRT_CUDA_DRIVER_H

#include "backend.h"

typedef int CUresult;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphExec_st *CUgraphExec;

enum {
    CUDA_SUCCESS = 0,
    CUDA_ERROR_INVALID_VALUE = 1,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NOT_FOUND = 500,
    CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    CUDA_ERROR_LAUNCH_FAILED = 719,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
    CU_EVENT_DEFAULT = 0,
    CU_EVENT_DISABLE_TIMING = 2,
    CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0,
    CU_JIT_ERROR_LOG_BUFFER = 5,
    CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
    CU_MEMHOSTALLOC_DEVICEMAP = 2,
    CU_MEMORYTYPE_HOST = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
    CU_POINTER_ATTRIBUTE_HOST_POINTER = 4,
    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_STREAM_NON_BLOCKING = 1,
};

typedef struct {
    CUfunction func;
    unsigned gridDimX, gridDimY, gridDimZ;
    unsigned blockDimX, blockDimY, blockDimZ;
    unsigned sharedMemBytes;
    void **kernelParams;
    void **extra;
    void *kern;
    CUcontext ctx;
} CUDA_KERNEL_NODE_PARAMS_v2;

/* Each function's name without "cu", the version suffix of its symbol, and its parameters. */
#define CUDA_FUNCTIONS(X)                                                                          \
    X(Init, , unsigned)                                                                            \
    X(GetErrorString, , CUresult, const char **)                                                   \
    X(DeviceGetCount, , int *)                                                                     \
    X(DeviceGet, , CUdevice *, int)                                                                \
    X(DeviceGetName, , char *, int, CUdevice)                                                      \
    X(DeviceGetAttribute, , int *, unsigned, CUdevice)                                             \
    X(DeviceTotalMem, _v2, size_t *, CUdevice)                                                     \
    X(DevicePrimaryCtxRetain, , CUcontext *, CUdevice)                                             \
    X(DevicePrimaryCtxRelease, _v2, CUdevice)                                                      \
    X(CtxGetCurrent, , CUcontext *)                                                                \
    X(CtxPushCurrent, _v2, CUcontext)                                                              \
    X(CtxPopCurrent, _v2, CUcontext *)                                                             \
    X(ThreadExchangeStreamCaptureMode, , unsigned *)                                               \
    X(MemGetInfo, _v2, size_t *, size_t *)                                                         \
    X(MemAlloc, _v2, CUdeviceptr *, size_t)                                                        \
    X(MemFree, _v2, CUdeviceptr)                                                                   \
    X(MemHostAlloc, , void **, size_t, unsigned)                                                   \
    X(MemHostGetDevicePointer, _v2, CUdeviceptr *, void *, unsigned)                               \
    X(MemFreeHost, , void *)                                                                       \
    X(PointerGetAttributes, , unsigned, unsigned *, void **, CUdeviceptr)                          \
    X(ModuleLoadDataEx, , CUmodule *, const void *, unsigned, unsigned *, void **)                 \
    X(ModuleGetFunction, , CUfunction *, CUmodule, const char *)                                   \
    X(ModuleUnload, , CUmodule)                                                                    \
    X(FuncGetAttribute, , int *, unsigned, CUfunction)                                             \
    X(FuncGetParamInfo, , CUfunction, size_t, size_t *, size_t *)                                  \
    X(LaunchKernel, , CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,      \
      unsigned, CUstream, void **, void **)                                                        \
    X(LaunchHostFunc, , CUstream, void (*)(void *), void *)                                        \
    X(StreamCreate, , CUstream *, unsigned)                                                        \
    X(StreamSynchronize, , CUstream)                                                               \
    X(StreamDestroy, _v2, CUstream)                                                                \
    X(EventCreate, , CUevent *, unsigned)                                                          \
    X(EventRecord, , CUevent, CUstream)                                                            \
    X(EventQuery, , CUevent)                                                                       \
    X(EventElapsedTime, , float *, CUevent, CUevent)                                               \
    X(EventDestroy, _v2, CUevent)                                                                  \
    X(GraphCreate, , CUgraph *, unsigned)                                                          \
    X(GraphAddKernelNode, _v2, CUgraphNode *, CUgraph, const CUgraphNode *, size_t,                \
      const CUDA_KERNEL_NODE_PARAMS_v2 *)                                                          \
    X(GraphAddEmptyNode, , CUgraphNode *, CUgraph, const CUgraphNode *, size_t)                    \
    X(GraphInstantiateWithFlags, , CUgraphExec *, CUgraph, unsigned long long)                     \
    X(GraphDestroy, , CUgraph)                                                                     \
    X(GraphUpload, , CUgraphExec, CUstream)                                                        \
    X(GraphLaunch, , CUgraphExec, CUstream)                                                        \
    X(GraphExecDestroy, , CUgraphExec)

typedef struct {
#define X(name, version, ...) CUresult (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(X)
#undef X
} cuda_driver;

/* Valid once cuda_load() has succeeded. */
extern cuda_driver cu;

/* Loads and initialises the driver, once for the process. */
mrt_status cuda_load(void);

/* Whether an earlier kernel has faulted, after which every call gives its error. */
static inline bool cuda_faulted(CUresult result) {
    return result >= CUDA_ERROR_ILLEGAL_ADDRESS && result <= CUDA_ERROR_LAUNCH_FAILED;
}

/* MRT_OK on success. Otherwise `failure`, unless memory ran out or a kernel has faulted, with a
 * message that says what `subject` failed and why. */
mrt_status cuda_status(CUresult result, mrt_status failure, const char *subject);

/* Calls `function` unless an earlier step has failed, and keeps the first failure in `result`. */
#define CUDA_STEP(result, function, ...)                                                           \
    ((result) = (result) == CUDA_SUCCESS ? cu.function(__VA_ARGS__) : (result))

#endif
