#include "cuda_gpu.h"

#include <stdexcept>
#include <utility>

namespace kvferry::cuda {

constexpr std::chrono::seconds CAPTURE_TIMEOUT{10};

Gpu::Scope::Scope(const Gpu& gpu)
    : driver_(gpu.driver),
      pushed_(driver_.cuCtxPushCurrent(gpu.context_) == SUCCESS),
      relaxed_(driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_) == SUCCESS) {}

Gpu::Scope::~Scope() {
    Context popped;
    if (relaxed_) driver_.cuThreadExchangeStreamCaptureMode(&capture_mode_);
    if (pushed_) driver_.cuCtxPopCurrent(&popped);
}

Gpu::Gpu(const std::string& library, int ordinal) : driver(library) {
    KVFERRY_CHECK(driver, cuDeviceGet, &device_, ordinal);
    KVFERRY_CHECK(driver, cuDevicePrimaryCtxRetain, &context_, device_);
}

int Gpu::attribute(int which) const {
    int value = 0;
    KVFERRY_CHECK(driver, cuDeviceGetAttribute, &value, which, device_);
    return value;
}

int Gpu::architecture() const {
    return attribute(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
           attribute(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

// A batch takes the pool's addresses for the device's own. Where they differ, it would destroy the engine's context.
bool Gpu::can_batch() const {
    return (driver.batch_12080 || driver.batch_13000) &&
           attribute(DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM);
}

std::string Gpu::bus_id() const {
    char id[32] = {};
    KVFERRY_CHECK(driver, cuDeviceGetPCIBusId, id, sizeof id - 1, device_);
    return id;
}

void Gpu::load_kernel(const std::string& image) {
    const Scope scope(*this);
    Module module;
    KVFERRY_CHECK(driver, cuModuleLoadData, &module, image.c_str());
    module_ = module;
    KVFERRY_CHECK(driver, cuModuleGetFunction, &kernel_, module_, "kvferry_move");
}

// At the greatest priority, a kernel takes the next multiprocessors that the model frees.
DriverStream Gpu::open_stream() const {
    int least, greatest;
    KVFERRY_CHECK(driver, cuCtxGetStreamPriorityRange, &least, &greatest);
    DriverStream stream;
    KVFERRY_CHECK(driver, cuStreamCreateWithPriority, &stream, STREAM_NON_BLOCKING, greatest);
    return stream;
}

Pointer Gpu::allocate(uint64_t size) const {
    const Scope scope(*this);
    Pointer address;
    KVFERRY_CHECK(driver, cuMemAlloc, &address, size);
    return address;
}

// A copy from pageable memory waits for the earlier work of its stream, so it gets a stream that has none.
Pointer Gpu::upload(const void* data, uint64_t size) const {
    const Scope scope(*this);
    const auto destroy = [&](DriverStream stream) { driver.cuStreamDestroy(stream); };
    const std::unique_ptr<CUstream_st, decltype(destroy)> stream(open_stream(), destroy);
    const Pointer address = allocate(size);
    try {
        KVFERRY_CHECK(driver, cuMemcpyHtoDAsync, address, data, size, stream.get());
        KVFERRY_CHECK(driver, cuStreamSynchronize, stream.get());
    } catch (const std::runtime_error&) {
        free(address);
        throw;
    }
    return address;
}

// Errors are ignored here and in `unpin`. They come only from a lost context, which has already freed everything.
void Gpu::free(Pointer address) const {
    const Scope scope(*this);
    driver.cuMemFree(address);
}

void Gpu::pin(uint64_t address, uint64_t size) const {
    const Scope scope(*this);
    KVFERRY_CHECK(driver, cuMemHostRegister, reinterpret_cast<void*>(address), size, MEMHOSTREGISTER_PORTABLE);
}

void Gpu::unpin(uint64_t address) const {
    const Scope scope(*this);
    driver.cuMemHostUnregister(reinterpret_cast<void*>(address));
}

Event Gpu::acquire_event() {
    Event event;
    std::unique_lock lock(mutex_);
    if (!spare_events_.empty()) {
        event = spare_events_.back();
        spare_events_.pop_back();
        return event;
    }
    lock.unlock();  // The driver may block, and a thread that holds the GIL may need this lock.
    KVFERRY_CHECK(driver, cuEventCreate, &event, EVENT_DISABLE_TIMING);
    lock.lock();
    return events_.emplace_back(event);
}

void Gpu::release_event(Event event) {
    std::lock_guard lock(mutex_);
    spare_events_.push_back(event);
}

void Gpu::set_failure(const std::string& failure) {
    std::lock_guard lock(mutex_);
    failure_ = failure;
}

std::string Gpu::failure() {
    std::lock_guard lock(mutex_);
    return failure_;
}

void Gpu::close() {
    if (!context_) return;
    {
        const Scope scope(*this);
        for (const Event event : std::exchange(events_, {})) driver.cuEventDestroy(event);
        if (module_) driver.cuModuleUnload(module_);
    }
    context_ = nullptr;
    driver.cuDevicePrimaryCtxRelease(device_);
}

ComputeFence::ComputeFence(std::shared_ptr<Gpu> gpu, const std::vector<uint64_t>& streams) : gpu_(std::move(gpu)) {
    for (const uint64_t stream : streams) streams_.push_back(reinterpret_cast<DriverStream>(stream));
    const Gpu::Scope scope(*gpu_);
    try {
        record();
    } catch (const std::runtime_error&) {
        // `has_passed` tries again, and fails its task if the error persists.
    }
}

ComputeFence::~ComputeFence() {
    for (const Event event : events_) gpu_->release_event(event);
}

bool ComputeFence::has_passed() {
    if (!record()) {
        if (std::chrono::steady_clock::now() - made_ < CAPTURE_TIMEOUT) return false;
        throw std::runtime_error("the engine's stream is being captured into a graph; transfer after the capture");
    }
    for (; passed_ < events_.size(); ++passed_) {
        const int result = gpu_->driver.cuEventQuery(events_[passed_]);
        if (result == ERROR_NOT_READY) return false;
        gpu_->driver.check("cuEventQuery", result);
    }
    return true;
}

// Records the remaining events. Returns false while one of those streams is captured into a graph.
bool ComputeFence::record() {
    for (; recorded_ < streams_.size(); ++recorded_) {
        const DriverStream stream = streams_[recorded_];
        if (capturing(stream)) return false;
        if (events_.size() == recorded_) events_.push_back(gpu_->acquire_event());
        KVFERRY_CHECK(gpu_->driver, cuEventRecord, events_[recorded_], stream);
        // A capture may have begun since. Asking about a captured event would break the engine's capture.
        if (capturing(stream)) return false;
    }
    return true;
}

bool ComputeFence::capturing(DriverStream stream) const {
    int status = STREAM_CAPTURE_STATUS_NONE;
    const int result = gpu_->driver.cuStreamIsCapturing(stream, &status);
    if (result == ERROR_STREAM_CAPTURE_IMPLICIT) return true;  // the legacy stream, while a blocking one is captured
    gpu_->driver.check("cuStreamIsCapturing", result);
    return status != STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace kvferry::cuda
