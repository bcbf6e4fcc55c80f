#include "cuda_pipeline.h"

#include <numeric>
#include <utility>

namespace kvferry::cuda {

constexpr size_t MAX_BATCH = 1024;  // Some drivers are reported to crash or hang on very large batches.

Pipeline::Pipeline(std::shared_ptr<Gpu> gpu, bool to_host, Sizes sizes)
    : gpu_(std::move(gpu)), driver_(gpu_->driver), to_host_(to_host), sizes_(sizes) {
    if (!sizes.chunk || sizes.chunk % 16 || !sizes.dma_piece || !sizes.buffers)
        throw std::invalid_argument("a size is 0, or the chunk's is not a multiple of 16");
    try {
        for (DriverStream* stream : {&dma_, &other_dma_, &callbacks_}) *stream = open_stream();
        last_piece_ = gpu_->acquire_event();
    } catch (const std::runtime_error&) {
        close();
        throw;
    }
}

DriverStream Pipeline::open_stream() { return streams_.emplace_back(gpu_->open_stream()); }

uint64_t Pipeline::open_staging() {
    std::lock_guard lock(mutex_);
    if (staging_) return 0;
    while (buffers_.size() < sizes_.buffers) buffers_.push_back({0, open_stream(), gpu_->acquire_event()});
    staging_ = gpu_->allocate(sizes_.buffers * sizes_.chunk);
    for (size_t i = 0; i < buffers_.size(); ++i) buffers_[i].address = staging_ + i * sizes_.chunk;
    return sizes_.buffers * sizes_.chunk;
}

// A wait captures its event as it is at that moment, so every event here may be recorded again at once.
void Pipeline::issue(const Route& route, const Chunk& chunk, void (*function)(void*), void* argument) {
    if (chunk.size()) {
        Event done = last_piece_;
        if (route.staged)
            done = stage(route, chunk);
        else
            transfer(route, chunk, route.memory->addresses(chunk.blocks, chunk.shards));
        KVFERRY_CHECK(driver_, cuStreamWaitEvent, callbacks_, done, 0);
    }
    KVFERRY_CHECK(driver_, cuLaunchHostFunc, callbacks_, function, argument);
}

// Returns the event that follows both the kernel and the DMA.
Event Pipeline::stage(const Route& route, const Chunk& chunk) {
    const Buffer& buffer = buffers_[next_buffer_++ % buffers_.size()];
    // For the DMA, describe the staging buffer as device memory whose blocks are whole shards, in order.
    const uint64_t shard_size = route.memory->shard_size;
    const Fragment shard{buffer.address - chunk.begin, shard_size, shard_size, 1, 0, 0, 0};
    int64_t in_order[CHUNK_BLOCKS];
    std::iota(in_order, in_order + chunk.blocks.size(), 0);

    if (to_host_) launch_kernel(route, chunk, buffer);
    KVFERRY_CHECK(driver_, cuStreamWaitEvent, dma_, buffer.last_use, 0);
    transfer(route, chunk, {&shard, 1, 1, shard_size, in_order, chunk.shards.data()});
    KVFERRY_CHECK(driver_, cuEventRecord, buffer.last_use, other_dma_);  // That stream has the last piece.
    if (!to_host_) launch_kernel(route, chunk, buffer);
    return buffer.last_use;
}

void Pipeline::launch_kernel(const Route& route, const Chunk& chunk, const Buffer& buffer) const {
    const Memory& memory = *route.memory;
    KernelArguments arguments{route.fragments, memory.fragments.size(), memory.heads, memory.shard_size, chunk.begin,
                              chunk.end,       buffer.address,          to_host_,     {}};
    std::copy(chunk.blocks.begin(), chunk.blocks.end(), arguments.blocks);
    void* parameters[] = {&arguments};
    const unsigned grid = (chunk.size() + BYTES_PER_THREAD_BLOCK - 1) / BYTES_PER_THREAD_BLOCK;
    KVFERRY_CHECK(driver_, cuStreamWaitEvent, buffer.kernels, buffer.last_use, 0);
    KVFERRY_CHECK(driver_, cuLaunchKernel, gpu_->kernel(), grid, 1, 1, THREADS_PER_BLOCK, 1, 1, 0, buffer.kernels,
                  parameters, nullptr);
    KVFERRY_CHECK(driver_, cuEventRecord, buffer.last_use, buffer.kernels);
}

void Pipeline::transfer(const Route& route, const Chunk& chunk, const Addresses& addresses) {
    // Neighbours from different fragments may lie in different allocations, which one DMA cannot span.
    const bool merge = addresses.fragment_count == 1;
    for (uint64_t begin = chunk.begin; begin < chunk.end; begin += sizes_.dma_piece) {
        KVFERRY_CHECK(driver_, cuStreamWaitEvent, dma_, last_piece_, 0);
        transfer_piece(route, Cursor(addresses, begin, std::min(begin + sizes_.dma_piece, chunk.end)), merge);
        KVFERRY_CHECK(driver_, cuEventRecord, last_piece_, dma_);
        std::swap(dma_, other_dma_);
    }
}

// Issues a DMA for every span. A span is split at the boundaries between the pool's separately pinned pieces.
void Pipeline::transfer_piece(const Route& route, Cursor cursor, bool merge) {
    device_.clear(), host_.clear(), lengths_.clear();  // A call that threw may have left some.
    for (Span span = cursor.next(); span.size;) {
        const uint64_t in_pin = span.host % route.pin_size, size = std::min(span.size, route.pin_size - in_pin);
        const Pointer host = route.memory->pool + span.host;
        if (merge && in_pin && !lengths_.empty() && device_.back() + lengths_.back() == span.device &&
            host_.back() + lengths_.back() == host) {
            lengths_.back() += size;
        } else {
            if (lengths_.size() == MAX_BATCH) flush(route.batched);
            device_.push_back(span.device), host_.push_back(host), lengths_.push_back(size);
        }
        span = size < span.size ? Span{span.device + size, span.host + size, span.size - size} : cursor.next();
    }
    flush(route.batched);
}

void Pipeline::flush(bool batched) {
    const size_t count = lengths_.size();
    if (batched && count > 1) {
        CopyAttributes attributes{MEMCPY_SRC_ACCESS_ORDER_STREAM, {}, MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
        Pointer *to = (to_host_ ? host_ : device_).data(), *from = (to_host_ ? device_ : host_).data();
        size_t first_index = 0, failed_index;
        driver_.check("cuMemcpyBatchAsync",
                      driver_.batch_13000
                          ? driver_.batch_13000(to, from, lengths_.data(), count, &attributes, &first_index, 1, dma_)
                          : driver_.batch_12080(to, from, lengths_.data(), count, &attributes, &first_index, 1,
                                                &failed_index, dma_));
    } else {
        for (size_t i = 0; i < count; ++i) {
            void* host = reinterpret_cast<void*>(host_[i]);
            if (to_host_)
                KVFERRY_CHECK(driver_, cuMemcpyDtoHAsync, host, device_[i], lengths_[i], dma_);
            else
                KVFERRY_CHECK(driver_, cuMemcpyHtoDAsync, device_[i], host, lengths_[i], dma_);
        }
    }
    device_.clear(), host_.clear(), lengths_.clear();
}

void Pipeline::check() const {
    const int result = driver_.cuStreamQuery(callbacks_);
    if (result != ERROR_NOT_READY) driver_.check("work on the GPU", result);
}

void Pipeline::synchronize() {
    std::lock_guard lock(mutex_);
    for (const DriverStream stream : streams_) driver_.cuStreamSynchronize(stream);
}

void Pipeline::close() {
    synchronize();
    for (const DriverStream stream : std::exchange(streams_, {})) driver_.cuStreamDestroy(stream);
    if (staging_) gpu_->free(std::exchange(staging_, 0));
}

}  // namespace kvferry::cuda
