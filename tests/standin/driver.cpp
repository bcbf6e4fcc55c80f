// A stand-in for libcuda, for tests. It runs the real kernel's source, one thread after another, and records each
// breach of the driver's rules. Its entry points take their types from NVIDIA's headers, not from kvferry's.
#include <cudaTypedefs.h>

#include <cstring>

#include "machine.h"

struct Index {
    unsigned x;
};
static thread_local Index threadIdx, blockIdx;
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#include "cuda_kernel.cu"

namespace {

Machine& gpu = *new Machine;
thread_local int contexts = 0;
thread_local bool in_host_function = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

constexpr CUresult OK = CUDA_SUCCESS;
enum Rule { FREE = 0, CONTEXT = 1, UNSAFE_IN_CAPTURE = 2, LETS_GO = 4 };

// What every entry point does first. Letting go works after a context error, so that leaks can still be counted.
CUresult admit(const std::string& name, int rules) {
    ++gpu.counts[name];
    gpu.changed.wait(gpu.mutex, [&] { return !gpu.held.count(name); });
    if (in_host_function) return gpu.violation(name + " inside a host function");
    if (rules & CONTEXT && !contexts) return gpu.violation(name + " with no current context");
    if (rules & UNSAFE_IN_CAPTURE && gpu.captures && capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        return gpu.violation(name + " broke another thread's capture");
    const auto injection = gpu.injections.find(name);
    if (injection != gpu.injections.end() && injection->second.first-- == 0) return injection->second.second;
    return rules & CONTEXT && !(rules & LETS_GO) ? gpu.context_error : OK;
}

std::map<std::string, std::map<int, void*>> entries;  // by name and version

#define ENTRY(name, version, rules, ...)                                                                  \
    CUresult body_##name##version(__VA_ARGS__);                                                           \
    const bool listed_##name##version = entries[#name][version] =                                         \
        reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>([](auto... arguments) -> CUresult { \
            std::lock_guard lock(gpu.mutex);                                                              \
            const CUresult refusal = admit(#name, rules);                                                 \
            return refusal ? refusal : body_##name##version(arguments...);                                \
        }));                                                                                              \
    CUresult body_##name##version(__VA_ARGS__)

CUstream resolve(CUstream stream) {
    if (!stream) return gpu.legacy ? gpu.legacy : gpu.legacy = gpu.open(true);
    if (stream->destroyed) gpu.violation("a destroyed stream was used");
    return stream;
}

CUstream own(CUstream stream) {
    if (resolve(stream)->engine) gpu.violation("the engine's stream, or the legacy one, was given work or waited for");
    return resolve(stream);
}

CUresult count(const char* what, int change) { return gpu.counts[what] += change, OK; }

CUresult remove(uint64_t address, Region::Kind kind) {
    const auto found = gpu.regions.find(address);
    if (found == gpu.regions.end() || found->second.kind != kind) return gpu.violation("unknown memory was released");
    for (const Access& access : found->second.accesses)
        if (!gpu.context_error && access.stream->ended < access.tick) return gpu.violation("busy memory was released");
    gpu.regions.erase(found);
    return count(kind == Region::PINNED ? "pins" : "allocations", -1);
}

CUresult dma(CUstream stream, CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t total) {
    std::vector<std::tuple<char*, char*, size_t>> copies;
    for (size_t i = 0; i < total; ++i) {
        Region *target = gpu.find(to[i], sizes[i]), *source = gpu.find(from[i], sizes[i]);
        if (!target || !source || (target->kind == Region::PINNED) == (source->kind == Region::PINNED))
            return gpu.violation("a copy is not between one allocation and one registration");
        for (const bool write : {false, true}) {
            Region& region = write ? *target : *source;
            if (region.kind == Region::ALLOCATED) gpu.touch(region, stream, (write ? to : from)[i], sizes[i], write);
            if (region.kind == Region::PINNED) region.accesses = {{0, 0, stream, stream->clock[stream] + 1, write}};
        }
        gpu.extend_run(stream, target->kind == Region::PINNED, sizes[i]);
        copies.emplace_back((char*)to[i], (char*)from[i], sizes[i]);  // backwards below: a batch has no order
    }
    gpu.enqueue(own(stream), "dma", [copies] {
        for (size_t i = copies.size(); i--;) std::apply(std::memcpy, copies[i]);
    });
    return count("descriptors", total);
}

CUresult batch(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t total, CUmemcpyAttributes* attributes,
               size_t* firsts, size_t kinds, CUstream stream) {
    if (!gpu.host_addresses_work) return gpu.violation("a batch has host addresses that the device cannot use");
    if (total > 4096) return gpu.violation("a batch is very large");
    if (!kinds || kinds > total || firsts[0] != 0) return gpu.violation("a batch's attributes do not start at 0");
    for (size_t i = 0; i < kinds; ++i)
        if (attributes[i].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_STREAM || (i && firsts[i] <= firsts[i - 1]))
            return gpu.violation("a batch may read its source early, or its attributes are out of order");
    return dma(own(stream), to, from, sizes, total);
}

constexpr int GUARDED = CONTEXT | UNSAFE_IN_CAPTURE;

ENTRY(cuInit, 2000, FREE, unsigned) { return OK; }
ENTRY(cuDriverGetVersion, 2020, FREE, int* version) { return *version = gpu.version, OK; }
ENTRY(cuGetErrorName, 6000, FREE, CUresult error, const char** name) {
    *name = error == CUDA_ERROR_OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == CUDA_ERROR_ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                                  : nullptr;
    return *name ? OK : CUDA_ERROR_INVALID_VALUE;
}
ENTRY(cuDeviceGet, 2000, FREE, CUdevice* device, int ordinal) { return *device = ordinal, OK; }
ENTRY(cuDeviceGetAttribute, 2000, FREE, int* value, CUdevice_attribute attribute, CUdevice) {
    if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
        return *value = gpu.host_addresses_work, OK;
    return *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, OK;
}
ENTRY(cuDeviceGetPCIBusId, 4010, FREE, char* id, int size, CUdevice) { return strncpy(id, "ABCD:EF:00.0", size), OK; }
ENTRY(cuDevicePrimaryCtxRetain, 7000, FREE, CUcontext* context, CUdevice) {
    return *context = reinterpret_cast<CUcontext>(&gpu), count("contexts", 1);
}
ENTRY(cuDevicePrimaryCtxRelease, 11000, FREE, CUdevice) { return count("contexts", -1); }
ENTRY(cuCtxPushCurrent, 4000, FREE, CUcontext context) {
    return context ? ++contexts, count("pushes", 1) : gpu.violation("a released context was used");
}
ENTRY(cuCtxPopCurrent, 4000, CONTEXT | LETS_GO, CUcontext*) { return --contexts, count("pushes", -1); }
ENTRY(cuThreadExchangeStreamCaptureMode, 10010, FREE, CUstreamCaptureMode* mode) {
    return std::swap(*mode, capture_mode), OK;
}
ENTRY(cuCtxGetStreamPriorityRange, 5050, CONTEXT, int* least, int* greatest) { return *least = 0, *greatest = -5, OK; }

ENTRY(cuStreamCreateWithPriority, 5050, CONTEXT, CUstream* stream, unsigned flags, int) {
    if (flags != CU_STREAM_NON_BLOCKING) return gpu.violation("a stream synchronises with the legacy stream");
    return *stream = gpu.open(false), count("streams", 1);
}
ENTRY(cuStreamDestroy, 4000, CONTEXT | LETS_GO, CUstream stream) {
    return own(stream)->destroyed = true, gpu.changed.notify_all(), count("streams", -1);
}
ENTRY(cuStreamIsCapturing, 10000, CONTEXT, CUstream stream, CUstreamCaptureStatus* status) {
    return *status = resolve(stream)->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, OK;
}
ENTRY(cuStreamQuery, 2000, GUARDED, CUstream stream) {
    return gpu.ended(own(stream)->clock) ? OK : CUDA_ERROR_NOT_READY;
}
ENTRY(cuStreamSynchronize, 2000, GUARDED, CUstream stream) {
    const Clock clock = own(stream)->clock;
    gpu.changed.wait(gpu.mutex, [&] { return gpu.context_error || gpu.ended(clock); });
    return gpu.merge(gpu.known, clock), gpu.context_error;
}
ENTRY(cuStreamWaitEvent, 3020, CONTEXT, CUstream stream, CUevent event, unsigned) {
    if (event->captured || event->destroyed) return gpu.violation("a captured or destroyed event was waited for");
    if (event->engine) return gpu.violation("a shared stream waits on the device for the engine");
    return gpu.merge(own(stream)->clock, event->clock), OK;
}
ENTRY(cuEventQuery, 2000, GUARDED, CUevent event) {
    if (event->captured || event->destroyed) return gpu.violation("a captured or destroyed event was queried");
    return gpu.ended(event->clock) ? gpu.merge(gpu.known, event->clock), OK : CUDA_ERROR_NOT_READY;
}
ENTRY(cuEventCreate, 2000, CONTEXT, CUevent* event, unsigned) { return *event = new CUevent_st, count("events", 1); }
ENTRY(cuEventDestroy, 4000, CONTEXT | LETS_GO, CUevent event) { return event->destroyed = true, count("events", -1); }
ENTRY(cuEventRecord, 2000, CONTEXT, CUevent event, CUstream stream) {
    if (event->destroyed) return gpu.violation("a destroyed event was recorded");
    event->engine = resolve(stream)->engine;
    return event->clock = resolve(stream)->clock, event->captured = resolve(stream)->capturing, OK;
}
ENTRY(cuLaunchHostFunc, 10000, CONTEXT, CUstream stream, CUhostFn function, void* argument) {
    gpu.enqueue(own(stream), "callback", [=] { in_host_function = true, function(argument); });
    return OK;
}

ENTRY(cuMemAlloc, 3020, GUARDED, CUdeviceptr* address, size_t size) {
    *address = reinterpret_cast<CUdeviceptr>(aligned_alloc(256, size + -size % 256));
    return gpu.regions[*address] = {Region::ALLOCATED, size}, count("allocations", 1);
}
ENTRY(cuMemFree, 3020, GUARDED | LETS_GO, CUdeviceptr address) {
    const CUresult result = remove(address, Region::ALLOCATED);
    if (result == OK) free(reinterpret_cast<void*>(address));
    return result;
}
ENTRY(cuMemHostRegister, 6050, GUARDED, void* pointer, size_t size, unsigned) {
    const auto address = reinterpret_cast<uint64_t>(pointer);
    if (address % 4096 || !size || gpu.find(address, 1) || gpu.find(address + size - 1, 1))
        return gpu.violation("a registration is unaligned, empty or overlaps another");
    return gpu.regions[address] = {Region::PINNED, size}, count("pins", 1);
}
ENTRY(cuMemHostUnregister, 4000, GUARDED | LETS_GO, void* pointer) {
    return remove(reinterpret_cast<uint64_t>(pointer), Region::PINNED);
}
ENTRY(cuMemcpyDtoHAsync, 3020, CONTEXT, void* host, CUdeviceptr from, size_t size, CUstream stream) {
    auto to = reinterpret_cast<CUdeviceptr>(host);
    return dma(own(stream), &to, &from, &size, 1);
}
ENTRY(cuMemcpyHtoDAsync, 3020, CONTEXT, CUdeviceptr to, const void* host, size_t size, CUstream stream) {
    auto from = reinterpret_cast<CUdeviceptr>(host);
    // A copy from pageable memory waits for its stream, which is harmless only while the stream is new.
    if (!gpu.find(from, 1) && own(stream)->clock.empty() && gpu.find(to, size))
        return std::memcpy(reinterpret_cast<void*>(to), host, size), OK;
    return dma(own(stream), &to, &from, &size, 1);
}
ENTRY(cuMemcpyBatchAsync, 12080, CONTEXT, CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t total,
      CUmemcpyAttributes* attributes, size_t* firsts, size_t kinds, size_t* culprit, CUstream stream) {
    return *culprit = SIZE_MAX, batch(to, from, sizes, total, attributes, firsts, kinds, stream);
}
ENTRY(cuMemcpyBatchAsync, 13000, CONTEXT, CUdeviceptr* to, CUdeviceptr* from, size_t* sizes, size_t total,
      CUmemcpyAttributes* attributes, size_t* firsts, size_t kinds, CUstream stream) {
    return batch(to, from, sizes, total, attributes, firsts, kinds, stream);
}

ENTRY(cuModuleLoadData, 2000, GUARDED, CUmodule* module, const void* image) {
    if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
    return *module = reinterpret_cast<CUmodule>(&gpu), count("modules", 1);
}
ENTRY(cuModuleUnload, 2000, GUARDED | LETS_GO, CUmodule) { return count("modules", -1); }
ENTRY(cuModuleGetFunction, 2000, CONTEXT, CUfunction* function, CUmodule, const char* name) {
    if (strcmp(name, "kvferry_move")) return CUDA_ERROR_NOT_FOUND;
    return *function = reinterpret_cast<CUfunction>(&gpu), OK;
}
ENTRY(cuLaunchKernel, 4000, CONTEXT, CUfunction function, unsigned grid, unsigned grid_y, unsigned grid_z,
      unsigned threads, unsigned threads_y, unsigned threads_z, unsigned, CUstream stream, void** parameters, void**) {
    const auto chunk = *static_cast<kvferry::cuda::KernelArguments*>(parameters[0]);
    Region* staging = gpu.find(chunk.staging, chunk.end - chunk.begin);
    if (!function || !staging || grid_y * grid_z * threads_y * threads_z != 1 ||
        chunk.end > kvferry::cuda::CHUNK_BLOCKS * chunk.shard_size)
        return gpu.violation("a kernel's launch is malformed");
    if (threads > 256) return gpu.violation("a thread block is too large to fit beside a model's");
    gpu.touch(*staging, own(stream), chunk.staging, chunk.end - chunk.begin, chunk.gather);
    gpu.enqueue(stream, "kernel", [=] {
        for (blockIdx.x = 0; blockIdx.x < grid; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kvferry::cuda::kvferry_move(chunk);
        if (chunk.gather && gpu.held.count("a flipped bit")) *reinterpret_cast<char*>(chunk.staging) ^= 1;
    });
    return OK;
}

}  // namespace

// Gives the newest signature that is no newer than `version`, as the driver does.
CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t, CUdriverProcAddressQueryResult*) {
    if (version > gpu.version) return CUDA_ERROR_INVALID_VALUE;
    const auto& versions = entries.at(name);
    const auto newer = versions.upper_bound(version);
    return *address = newer == versions.begin() ? nullptr : std::prev(newer)->second, OK;
}

// What tests steer it with. See __init__.py.
#define CONTROL(result, name, parameters, ...)                  \
    extern "C" result standin_##name parameters {               \
        std::lock_guard lock(gpu.mutex);                        \
        gpu.changed.notify_all(); /* seen once we let go */     \
        __VA_ARGS__;                                            \
    }

CONTROL(void, set_version, (long version), gpu.version = version)
CONTROL(void, use_device_addresses, (), gpu.host_addresses_work = false)
CONTROL(void, add_memory, (uint64_t address, uint64_t size), gpu.regions[address] = {Region::ENGINE, size})
CONTROL(void, hold, (const char* kind), gpu.held.insert(kind))
CONTROL(void, hold_after, (const char* kind, long more), gpu.holds_to_come[kind] = more)
CONTROL(void, release, (const char* kind), gpu.held.erase(kind))
CONTROL(void, fail, (const char* name, long after), gpu.injections[name] = {after, CUDA_ERROR_OUT_OF_MEMORY})
CONTROL(void, lose_context, (), gpu.context_error = CUDA_ERROR_ILLEGAL_ADDRESS)
CONTROL(long, count, (const char* name), return gpu.counts[name])
CONTROL(void, reset, (const char* name), gpu.counts[name] = 0)
CONTROL(const char*, violations, (), return gpu.violations.c_str())
CONTROL(CUstream, open_stream, (), return gpu.open(true))
CONTROL(void, capture, (CUstream stream, long on), resolve(stream)->capturing = on, gpu.captures += on ? 1 : -1)
CONTROL(void, compute, (CUstream stream, void* to, void* from, size_t size),
        gpu.enqueue(resolve(stream), "compute", [=] { std::memcpy(to, from, size); }))
CONTROL(void, await, (const char* name), gpu.changed.wait(gpu.mutex, [&] { return gpu.counts[name] > 0; }))
