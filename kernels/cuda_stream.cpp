#include "cuda_stream.h"

#include <pthread.h>

namespace kvferry::cuda {

using namespace std::chrono_literals;

// The driver announces neither a context error nor the end of a capture, so both are polled for.
constexpr auto WATCH_INTERVAL = 50ms, CAPTURE_INTERVAL = 1ms;
constexpr auto CAPTURE_TIMEOUT = 10s;

Stream::Stream(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Memory> memory, uint64_t pin_size, uint64_t buffer_size)
    : gpu_(std::move(gpu)), memory_(std::move(memory)), can_stage_(buffer_size && gpu_->kernel()) {
    const Gpu::Scope scope(*gpu_);
    pipeline_.emplace(gpu_, memory_, pin_size, buffer_size);
    thread_ = std::thread(&Stream::serve, this);
}

void Stream::copy(Copy copy, Method method) {
    if (copy.memory != memory_ || (method.staged && !can_stage_) || (method.batched && !gpu_->can_batch()))
        throw std::invalid_argument("the stream was not opened for this memory or method");
    enqueue(Transfer{std::move(copy), method});
}

void Stream::launch(std::shared_ptr<Completions> completions, Completion completion) {
    enqueue(Callback{std::move(completions), std::move(completion), {}});
}

double Stream::seconds() const {
    std::lock_guard lock(pending_->mutex);
    return std::chrono::duration<double>(pending_->latest).count();
}

void Stream::close() {
    std::call_once(joined_, [&] {
        std::unique_lock lock(mutex_);
        closing_ = true;
        changed_.notify_one();
        lock.unlock();
        thread_.join();
    });
}

// Work is accepted until the stream has drained, so a refusal tells the caller that no memory is being touched.
void Stream::enqueue(Work work) {
    std::lock_guard lock(mutex_);
    if (closed_) throw std::runtime_error("the stream is closed");
    queue_.push_back(std::move(work));
    changed_.notify_one();
}

void Stream::serve() {
    pthread_setname_np(pthread_self(), "kvferry-cuda");
    const Gpu::Scope scope(*gpu_);
    const auto has_work = [&] { return closing_ || !queue_.empty(); };
    for (std::unique_lock lock(mutex_); !closed_;) {
        if (has_pending_callbacks())
            changed_.wait_for(lock, WATCH_INTERVAL, has_work);
        else
            changed_.wait(lock, has_work);
        std::optional<Work> work;
        if (!queue_.empty()) work = std::move(queue_.front()), queue_.pop_front();
        const bool last = closing_ && !work;
        lock.unlock();
        try {
            if (work)
                std::visit([&](auto& one) { run(one); }, *work);
            else
                pipeline_->check();
            if (last) drain();
        } catch (const std::runtime_error& error) {
            gpu_->set_failure(error.what());
            if (work && std::holds_alternative<Transfer>(*work)) failed_ = true;
            drain();
        }
        lock.lock();
        closed_ = last && queue_.empty();
    }
    pipeline_->close();
}

void Stream::run(Transfer& transfer) {
    if (failed_) return;
    start_ = Clock::now();
    while (transfer.copy.after && !transfer.copy.after->record()) {
        std::unique_lock lock(mutex_);
        if (changed_.wait_for(lock, CAPTURE_INTERVAL, [&] { return closing_; }) ||
            Clock::now() - start_ > CAPTURE_TIMEOUT)
            throw std::runtime_error("the engine's stream is being captured into a graph; transfer after the capture");
    }
    pipeline_->copy(transfer.copy, transfer.method);
}

void Stream::run(Callback& callback) {
    callback.start = start_;
    callback.completion.failed = std::exchange(failed_, false);
    std::unique_lock lock(pending_->mutex);
    auto handle =
        std::make_unique<CallbackHandle>(CallbackHandle{pending_, pending_->ended + pending_->callbacks.size()});
    pending_->callbacks.push_back(std::move(callback));
    lock.unlock();
    pipeline_->launch_host_function(host_function, handle.get());
    handle.release();  // `host_function` now owns it. It leaks if the context dies first.
}

// Runs on the driver's thread, where a CUDA call is forbidden and waiting for the GIL can deadlock.
void Stream::host_function(void* argument) {
    const std::unique_ptr<CallbackHandle> handle(static_cast<CallbackHandle*>(argument));
    std::lock_guard lock(handle->pending->mutex);
    if (handle->number == handle->pending->ended) handle->pending->complete_oldest(false);
}

void Stream::PendingCallbacks::complete_oldest(bool failed) {
    Callback& callback = callbacks.front();
    latest = Clock::now() - callback.start;
    callback.completion.failed |= failed;
    callback.completions->add(std::move(callback.completion));
    callbacks.pop_front();
    ++ended;
}

bool Stream::has_pending_callbacks() const {
    std::lock_guard lock(pending_->mutex);
    return !pending_->callbacks.empty();
}

// Waits for the driver's streams. A callback that has not run by then never will, so it is completed as failed.
void Stream::drain() {
    pipeline_->synchronize();
    std::lock_guard lock(pending_->mutex);
    while (!pending_->callbacks.empty()) pending_->complete_oldest(true);
}

}  // namespace kvferry::cuda
