#include "cuda_pipeline.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cuda_chunk.h"

namespace kvferry::cuda {

constexpr size_t MAX_BATCH = 1024;  // some drivers are reported to crash or hang on very large batches

Pipeline::Pipeline(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Memory> memory, uint64_t pin_size,
                   uint64_t buffer_size)
    : gpu_(std::move(gpu)),
      driver_(gpu_->driver),
      memory_(std::move(memory)),
      pin_size_(pin_size),
      buffer_size_(buffer_size) {
    if (pin_size == 0 || buffer_size % 16) throw std::invalid_argument("pin_size is 0 or buffer_size is unaligned");
    try {
        open();
    } catch (const std::runtime_error&) {
        close();
        throw;
    }
}

void Pipeline::open() {
    int least, greatest;  // at the greatest priority, a kernel takes the next multiprocessors that the model frees
    KVFERRY_CHECK(driver_, cuCtxGetStreamPriorityRange, &least, &greatest);
    for (DriverStream* stream : {&dma_, &kernels_, &callbacks_})
        KVFERRY_CHECK(driver_, cuStreamCreateWithPriority, stream, STREAM_NON_BLOCKING, greatest);
    done_ = gpu_->acquire_event();
    if (buffer_size_ == 0) return;
    const size_t table_size = memory_->fragments.size() * sizeof(Fragment);
    fragments_ = allocation_ = gpu_->allocate(2 * buffer_size_ + table_size);
    for (Buffer& buffer : buffers_) {
        buffer = {fragments_, gpu_->acquire_event(), gpu_->acquire_event()};
        fragments_ += buffer_size_;
    }
    KVFERRY_CHECK(driver_, cuMemcpyHtoDAsync, fragments_, memory_->fragments.data(), table_size, kernels_);
}

void Pipeline::copy(const Copy& copy, Method method) {
    if (copy.after) copy.after->make_wait(method.staged ? kernels_ : dma_);
    if (!method.staged) {
        // Neighbours from different fragments may lie in different allocations, which one DMA cannot span.
        const bool merge = memory_->fragments.size() == 1;
        return transfer(Cursor(copy.addresses(), 0, copy.size()), merge, copy.to_host, method.batched);
    }
    for (uint64_t begin = 0, end; begin < copy.size(); begin = end) {
        const uint64_t block_limit = (begin / memory_->shard_size + CHUNK_BLOCKS) * memory_->shard_size;
        end = std::min({begin + buffer_size_, block_limit, copy.size()});
        stage(copy, begin, end, method.batched);
    }
}

void Pipeline::stage(const Copy& copy, uint64_t begin, uint64_t end, bool batched) {
    const Buffer& buffer = buffers_[next_buffer_++ % 2];
    const uint64_t shard_size = memory_->shard_size, first = begin / shard_size, skipped = first * shard_size;
    const uint64_t count = (end - 1) / shard_size + 1 - first;
    const uint64_t fragment_count = memory_->fragments.size(), from = begin - skipped, to = end - skipped;
    Chunk chunk{fragments_, fragment_count, memory_->heads, shard_size, from, to, buffer.address, copy.to_host, {}};
    std::copy_n(&copy.blocks[first], count, chunk.blocks);

    const auto run = [&](DriverStream stream) {
        if (stream == kernels_) {
            void* parameters[] = {&chunk};
            KVFERRY_CHECK(driver_, cuLaunchKernel, gpu_->kernel(), GRID_SIZE, 1, 1, GRID_THREADS, 1, 1, 0, kernels_,
                          parameters, nullptr);
            return;
        }
        // For the DMA, describe the staging buffer as device memory whose blocks are whole shards, in order.
        const Fragment shard{buffer.address - chunk.begin, shard_size, shard_size, 1, 0, 0, 0};
        int64_t in_order[CHUNK_BLOCKS];
        std::iota(in_order, in_order + count, 0);
        const Addresses addresses{&shard, 1, 1, shard_size, in_order, &copy.shards[first]};
        transfer(Cursor(addresses, chunk.begin, chunk.end), true, copy.to_host, batched);
    };
    const DriverStream producer = copy.to_host ? kernels_ : dma_, consumer = copy.to_host ? dma_ : kernels_;
    KVFERRY_CHECK(driver_, cuStreamWaitEvent, producer, buffer.emptied, 0);
    run(producer);
    wait_for_stream(consumer, producer, buffer.filled);
    run(consumer);
    KVFERRY_CHECK(driver_, cuEventRecord, buffer.emptied, consumer);
}

// Issues a DMA for every span. A span is split at the boundaries between the pool's separately pinned pieces.
void Pipeline::transfer(Cursor cursor, bool merge, bool to_host, bool batched) {
    device_.clear(), host_.clear(), sizes_.clear();  // a call that threw may have left some
    for (Span span = cursor.next(); span.size;) {
        const uint64_t in_piece = span.host % pin_size_, size = std::min(span.size, pin_size_ - in_piece);
        const Pointer host = memory_->pool + span.host;
        if (merge && in_piece && !sizes_.empty() && device_.back() + sizes_.back() == span.device &&
            host_.back() + sizes_.back() == host) {
            sizes_.back() += size;
        } else {
            if (sizes_.size() == MAX_BATCH) flush(to_host, batched);
            device_.push_back(span.device), host_.push_back(host), sizes_.push_back(size);
        }
        span = size < span.size ? Span{span.device + size, span.host + size, span.size - size} : cursor.next();
    }
    flush(to_host, batched);
}

void Pipeline::flush(bool to_host, bool batched) {
    const size_t count = sizes_.size();
    if (batched && count > 1) {
        CopyAttributes attributes{MEMCPY_SRC_ACCESS_ORDER_STREAM, {}, MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE};
        Pointer *to = (to_host ? host_ : device_).data(), *from = (to_host ? device_ : host_).data();
        size_t first_index = 0, failed_index;
        driver_.check("cuMemcpyBatchAsync",
                      driver_.batch_13000
                          ? driver_.batch_13000(to, from, sizes_.data(), count, &attributes, &first_index, 1, dma_)
                          : driver_.batch_12080(to, from, sizes_.data(), count, &attributes, &first_index, 1,
                                                &failed_index, dma_));
    } else {
        for (size_t i = 0; i < count; ++i) {
            void* host = reinterpret_cast<void*>(host_[i]);
            if (to_host)
                KVFERRY_CHECK(driver_, cuMemcpyDtoHAsync, host, device_[i], sizes_[i], dma_);
            else
                KVFERRY_CHECK(driver_, cuMemcpyHtoDAsync, device_[i], host, sizes_[i], dma_);
        }
    }
    device_.clear(), host_.clear(), sizes_.clear();
}

// A wait captures the event as it is now, so the event may be recorded again at once.
void Pipeline::wait_for_stream(DriverStream waiting, DriverStream awaited, Event event) const {
    KVFERRY_CHECK(driver_, cuEventRecord, event, awaited);
    KVFERRY_CHECK(driver_, cuStreamWaitEvent, waiting, event, 0);
}

void Pipeline::launch_host_function(void (*function)(void*), void* argument) {
    wait_for_stream(callbacks_, dma_, done_);
    if (buffer_size_) wait_for_stream(callbacks_, kernels_, done_);
    KVFERRY_CHECK(driver_, cuLaunchHostFunc, callbacks_, function, argument);
}

void Pipeline::check() const {
    const int result = driver_.cuStreamQuery(callbacks_);
    if (result != ERROR_NOT_READY) driver_.check("work on the GPU", result);
}

void Pipeline::synchronize() const {
    for (const DriverStream stream : {dma_, kernels_, callbacks_})
        if (stream) driver_.cuStreamSynchronize(stream);
}

void Pipeline::close() {
    synchronize();
    for (DriverStream* stream : {&dma_, &kernels_, &callbacks_})
        if (*stream) driver_.cuStreamDestroy(std::exchange(*stream, nullptr));
    if (allocation_) gpu_->free(std::exchange(allocation_, 0));
}

}  // namespace kvferry::cuda
