// The part of the CUDA driver that kvferry calls, declared here so that building needs no toolkit.
// tests/standin/signatures.cpp checks all of it against NVIDIA's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace kvferry::cuda {

using Context = CUctx_st*;
using Event = CUevent_st*;
using Function = CUfunc_st*;
using Module = CUmod_st*;
using DriverStream = CUstream_st*;  // kvferry's own streams share a few of these.
using Pointer = unsigned long long;

struct CopyAttributes {
    int source_order;
    int location_hints[4];
    unsigned flags;
};

// Each is NVIDIA's CUDA_ or CU_ constant of the same name.
#define KVFERRY_CUDA_CONSTANTS(X)                                           \
    X(CUDA_, SUCCESS, 0)                                                    \
    X(CUDA_, ERROR_NOT_READY, 600)                                          \
    X(CUDA_, ERROR_STREAM_CAPTURE_IMPLICIT, 906)                            \
    X(CU_, DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 91)    \
    X(CU_, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                   \
    X(CU_, DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                   \
    X(CU_, EVENT_DISABLE_TIMING, 2)                                         \
    X(CU_, GET_PROC_ADDRESS_LEGACY_STREAM, 1)                               \
    X(CU_, MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE, 1)                      \
    X(CU_, MEMCPY_SRC_ACCESS_ORDER_STREAM, 1)                               \
    X(CU_, MEMHOSTREGISTER_PORTABLE, 1)                                     \
    X(CU_, STREAM_CAPTURE_MODE_RELAXED, 2)                                  \
    X(CU_, STREAM_CAPTURE_STATUS_NONE, 0)                                   \
    X(CU_, STREAM_NON_BLOCKING, 1)

// Name, the version that selects this signature, parameters. Every CUDA 12 driver has them.
#define KVFERRY_CUDA_CALLS(X)                                                                               \
    X(cuCtxGetStreamPriorityRange, 5050, int*, int*)                                                        \
    X(cuCtxPopCurrent, 4000, Context*)                                                                      \
    X(cuCtxPushCurrent, 4000, Context)                                                                      \
    X(cuDeviceGet, 2000, int*, int)                                                                         \
    X(cuDeviceGetAttribute, 2000, int*, int, int)                                                           \
    X(cuDeviceGetPCIBusId, 4010, char*, int, int)                                                           \
    X(cuDevicePrimaryCtxRelease, 11000, int)                                                                \
    X(cuDevicePrimaryCtxRetain, 7000, Context*, int)                                                        \
    X(cuDriverGetVersion, 2020, int*)                                                                       \
    X(cuEventCreate, 2000, Event*, unsigned)                                                                \
    X(cuEventDestroy, 4000, Event)                                                                          \
    X(cuEventQuery, 2000, Event)                                                                            \
    X(cuEventRecord, 2000, Event, DriverStream)                                                             \
    X(cuGetErrorName, 6000, int, const char**)                                                              \
    X(cuInit, 2000, unsigned)                                                                               \
    X(cuLaunchHostFunc, 10000, DriverStream, void (*)(void*), void*)                                        \
    X(cuLaunchKernel, 4000, Function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
      DriverStream, void**, void**)                                                                         \
    X(cuMemAlloc, 3020, Pointer*, size_t)                                                                   \
    X(cuMemFree, 3020, Pointer)                                                                             \
    X(cuMemHostRegister, 6050, void*, size_t, unsigned)                                                     \
    X(cuMemHostUnregister, 4000, void*)                                                                     \
    X(cuMemcpyDtoHAsync, 3020, void*, Pointer, size_t, DriverStream)                                        \
    X(cuMemcpyHtoDAsync, 3020, Pointer, const void*, size_t, DriverStream)                                  \
    X(cuModuleGetFunction, 2000, Function*, Module, const char*)                                            \
    X(cuModuleLoadData, 2000, Module*, const void*)                                                         \
    X(cuModuleUnload, 2000, Module)                                                                         \
    X(cuStreamCreateWithPriority, 5050, DriverStream*, unsigned, int)                                       \
    X(cuStreamDestroy, 4000, DriverStream)                                                                  \
    X(cuStreamIsCapturing, 10000, DriverStream, int*)                                                       \
    X(cuStreamQuery, 2000, DriverStream)                                                                    \
    X(cuStreamSynchronize, 2000, DriverStream)                                                              \
    X(cuStreamWaitEvent, 3020, DriverStream, Event, unsigned)                                               \
    X(cuThreadExchangeStreamCaptureMode, 10010, int*)

#define X(prefix, name, value) constexpr int name = value;
KVFERRY_CUDA_CONSTANTS(X)
#undef X

using GetProcAddress = int (*)(const char*, void**, int, uint64_t, int*);

// Throws std::runtime_error, naming the call and the driver's error, unless the call succeeds.
#define KVFERRY_CHECK(driver, name, ...) (driver).check(#name, (driver).name(__VA_ARGS__))

struct Driver {
    // Loads and initialises `library`, for the life of the process.
    explicit Driver(const std::string& library);

    void check(const char* call, int result) const;

#define X(name, version, ...) int (*name)(__VA_ARGS__) = nullptr;
    KVFERRY_CUDA_CALLS(X)
#undef X

    // cuMemcpyBatchAsync came in 12.8 and lost a parameter in 13.0. At most one of these is set.
    int (*batch_12080)(Pointer*, Pointer*, size_t*, size_t, CopyAttributes*, size_t*, size_t, size_t*,
                       DriverStream) = nullptr;
    int (*batch_13000)(Pointer*, Pointer*, size_t*, size_t, CopyAttributes*, size_t*, size_t, DriverStream) = nullptr;
};

}  // namespace kvferry::cuda
