#include "cuda_stream.h"

namespace kvferry::cuda {

Stream::Stream(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<const Memory> memory, uint64_t pin_size,
               bool staged, bool batched)
    : scheduler_(std::move(scheduler)) {
    const Gpu& gpu = *scheduler_->gpu;
    if (pin_size == 0 || (staged && !gpu.kernel()) || (batched && !gpu.can_batch()))
        throw std::invalid_argument("pin_size is 0, or the GPU does not have this method");
    lane_->route = {memory, pin_size, staged, batched};
    if (!staged) return;
    const Gpu::Scope scope(gpu);
    staging_size = scheduler_->open_staging();
    lane_->route.fragments = gpu.upload(memory->fragments.data(), memory->fragments.size() * sizeof(Fragment));
}

void Stream::copy(Copy copy) {
    if (copy.memory != lane_->route.memory || copy.to_host != scheduler_->to_host)
        throw std::invalid_argument("the stream was not opened for this memory or direction");
    submit(std::move(copy));
}

void Stream::launch(std::shared_ptr<Completions> completions, Completion completion) {
    submit(Callback{std::move(completions), std::move(completion)});
}

// Work is accepted until the stream has drained, so a refusal tells the caller that no memory is being touched.
void Stream::submit(Work work) {
    std::lock_guard lock(mutex_);
    if (closed_) throw std::runtime_error("the stream is closed");
    scheduler_->submit(lane_, std::move(work));
    has_work_ = true;
}

void Stream::close() {
    std::call_once(drained_, [&] {
        lane_->closing = true;
        const auto drained = std::make_shared<Completions>();
        std::unique_lock lock(mutex_);
        while (std::exchange(has_work_, false)) {
            scheduler_->submit(lane_, Callback{drained, {}});
            lock.unlock();
            drained->take();
            lock.lock();
        }
        closed_ = true;
        lock.unlock();
        if (lane_->route.fragments) scheduler_->gpu->free(lane_->route.fragments);
    });
}

}  // namespace kvferry::cuda
