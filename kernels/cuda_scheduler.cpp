#include "cuda_scheduler.h"

#include <pthread.h>

namespace kvferry::cuda {

using namespace std::chrono_literals;

// The driver announces neither a context error nor that a fence has passed, so both are polled for.
constexpr auto CONTEXT_INTERVAL = 50ms;
constexpr auto FENCE_INTERVAL = 200us;

Scheduler::Scheduler(std::shared_ptr<Gpu> shared_gpu, bool to_host, Sizes sizes)
    : gpu(std::move(shared_gpu)), to_host(to_host), sizes_(sizes) {
    const Gpu::Scope scope(*gpu);
    pipeline_.emplace(gpu, to_host, sizes);
    thread_ = std::thread(&Scheduler::serve, this);
}

void Scheduler::submit(std::shared_ptr<Lane> lane, Work work) {
    std::lock_guard lock(state_->mutex);
    if (state_->closing) throw std::runtime_error("the GPU's scheduler is closed");
    state_->submitted.emplace_back(std::move(lane), std::move(work));
    state_->has_news = true;
    state_->changed.notify_one();
}

void Scheduler::close() {
    std::call_once(joined_, [&] {
        std::unique_lock lock(state_->mutex);
        state_->closing = state_->has_news = true;
        state_->changed.notify_one();
        lock.unlock();
        thread_.join();
    });
}

// The lock is never held during a driver call, because that call may be waiting for a host function.
void Scheduler::serve() {
    pthread_setname_np(pthread_self(), to_host ? "kvferry-stores" : "kvferry-loads");
    const Gpu::Scope scope(*gpu);
    for (bool issued_one = false;;) {
        std::unique_lock lock(state_->mutex);
        const bool is_quiet = !issued_one && !wait_for_news(lock);
        state_->has_news = false;
        for (auto& [lane, work] : std::exchange(state_->submitted, {})) {
            if (lane->queue.empty()) turns_.push_back(lane);
            lane->queue.push_back(std::move(work));
        }
        const bool is_busy = !state_->issued.empty(), may_issue = has_room();
        if (state_->closing && turns_.empty() && !is_busy) break;
        lock.unlock();
        try {
            if (is_quiet && is_busy) pipeline_->check();  // After a context error, the driver drops host functions.
            issued_one = may_issue && issue_next();
        } catch (const std::runtime_error& error) {
            gpu->set_failure(error.what());
            fail_issued();
        }
    }
    pipeline_->close();
}

// Returns false if it is time to poll instead.
bool Scheduler::wait_for_news(std::unique_lock<std::mutex>& lock) {
    const auto has_news = [&] { return state_->has_news; };
    if (has_room() && !turns_.empty()) return state_->changed.wait_for(lock, FENCE_INTERVAL, has_news);
    if (!state_->issued.empty()) return state_->changed.wait_for(lock, CONTEXT_INTERVAL, has_news);
    state_->changed.wait(lock, has_news);
    return true;
}

// One chunk more than there are buffers, so that a buffer is used again without waiting for this thread.
bool Scheduler::has_room() const { return state_->issued.size() <= sizes_.buffers; }

// Issues a chunk of the first lane that is ready. Returns false if none is.
bool Scheduler::issue_next() {
    for (size_t left = turns_.size(); left; --left) {
        const std::shared_ptr<Lane> lane = std::move(turns_.front());
        turns_.pop_front();
        Chunk chunk;
        Issued issued{lane, {}};
        take(*lane, chunk, issued);
        if (!lane->queue.empty()) turns_.push_back(lane);
        if (!chunk.size() && issued.callbacks.empty()) continue;

        std::unique_lock lock(state_->mutex);
        std::unique_ptr<HostFunctionArgument> argument(
            new HostFunctionArgument{state_, state_->ended + state_->issued.size()});
        state_->issued.push_back(std::move(issued));
        lock.unlock();
        pipeline_->issue(lane->route, chunk, host_function, argument.get());
        argument.release();  // `host_function` now owns it. It leaks if the context dies first.
        return true;
    }
    return false;
}

// Takes work from the front of the lane, until the chunk is full or a copy has to wait.
void Scheduler::take(Lane& lane, Chunk& chunk, Issued& issued) {
    for (; !lane.queue.empty(); lane.queue.pop_front(), lane.position = 0) {
        if (Callback* callback = std::get_if<Callback>(&lane.queue.front())) {
            callback->completion.failed = std::exchange(lane.failed, false);
            issued.callbacks.push_back(std::move(*callback));
            issued.ends_with_copy = false;
            continue;
        }
        const Copy& copy = std::get<Copy>(lane.queue.front());
        if (!lane.failed && must_wait(lane, copy)) return;
        if (lane.failed) continue;
        const uint64_t added = chunk.append(copy, lane.position, sizes_.chunk);
        issued.ends_with_copy |= added > 0;
        if ((lane.position += added) < copy.size()) return;
    }
}

// Whether the engine's kernels are still ahead of the copy. Fails the lane if the copy can never start.
bool Scheduler::must_wait(Lane& lane, const Copy& copy) {
    try {
        if (!copy.after || copy.after->has_passed()) return false;
        if (!lane.closing) return true;
        gpu->set_failure("the stream was closed while a copy waited for the engine's kernels");
    } catch (const std::runtime_error& error) {
        gpu->set_failure(error.what());
    }
    lane.failed = true;
    return false;
}

// Waits for the driver's streams. A host function that has not run by then never will, so its chunk has failed.
void Scheduler::fail_issued() {
    pipeline_->synchronize();
    std::lock_guard lock(state_->mutex);
    while (!state_->issued.empty()) {
        state_->issued.front().lane->failed |= state_->issued.front().ends_with_copy;
        state_->complete_oldest(true);
    }
}

// Runs on the driver's thread, where a CUDA call is forbidden and waiting for the GIL can deadlock.
void Scheduler::host_function(void* given) {
    const std::unique_ptr<HostFunctionArgument> argument(static_cast<HostFunctionArgument*>(given));
    std::lock_guard lock(argument->state->mutex);
    if (argument->number == argument->state->ended) argument->state->complete_oldest(false);
}

void Scheduler::State::complete_oldest(bool failed) {
    for (Callback& callback : issued.front().callbacks) {
        callback.completion.failed |= failed;
        callback.completions->add(std::move(callback.completion));
    }
    issued.pop_front();
    ++ended;
    has_news = true;
    changed.notify_one();
}

}  // namespace kvferry::cuda
