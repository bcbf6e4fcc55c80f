#include "copy_thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace kvferry {
namespace {

constexpr uint64_t kChunkSize = 256 << 10;
constexpr uint64_t kSmallestSharedCopy = 1 << 20;  // Waking a helper takes about as long as copying half of this.
constexpr auto kLongWork = std::chrono::milliseconds(1);

// A store yields between chunks. Otherwise it would keep its core for a whole time slice, while the threads that serve
// a load wait for one. If the yield gives the core to long-running work, the store does not yield again for an eighth
// of the time that it lost. So it cannot be starved, and two stores soon stop yielding to each other.
void yield_to_loads() {
    using Clock = std::chrono::steady_clock;
    thread_local Clock::time_point keep_until;
    const Clock::time_point before = Clock::now();
    if (before < keep_until) return;
    std::this_thread::yield();
    const Clock::time_point after = Clock::now();
    if (after - before > kLongWork) keep_until = after + (after - before) / 8;
}

}  // namespace

CopyThreadPool::CopyThreadPool(unsigned helpers, CopyFunction copy_function) : copy_function_(copy_function) {
    while (helpers_.size() < helpers) helpers_.emplace_back(&CopyThreadPool::run_helper, this);
}

CopyThreadPool::~CopyThreadPool() {
    {
        std::lock_guard lock(mutex_);
        stopping_ = true;
    }
    job_added_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
}

void CopyThreadPool::run(const Copy& copy) {
    if (helpers_.empty() || copy.size() < kSmallestSharedCopy) return copy_function_(copy, 0, copy.size());
    Job job{copy};
    {
        std::lock_guard lock(mutex_);
        copy.to_host ? jobs_.push_back(&job) : jobs_.push_front(&job);
        front_job_ = jobs_.front();
    }
    job_added_.notify_all();
    while (copy_chunk(job)) {
    }
    std::unique_lock lock(mutex_);
    remove_job(job);
    helper_left_.wait(lock, [&] { return job.helpers == 0; });
}

// Copies one chunk. Returns false if no chunk was left.
bool CopyThreadPool::copy_chunk(Job& job) {
    const uint64_t begin = job.next.fetch_add(kChunkSize), size = job.copy.size();
    if (begin >= size) return false;
    copy_function_(job.copy, begin, std::min(begin + kChunkSize, size));
    if (job.copy.to_host && begin + kChunkSize < size) yield_to_loads();
    return true;
}

void CopyThreadPool::run_helper() {
    pthread_setname_np(pthread_self(), "kvferry-copy");
    std::unique_lock lock(mutex_);
    while (true) {
        job_added_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
        if (stopping_) return;
        Job& job = *jobs_.front();
        ++job.helpers;
        lock.unlock();
        bool more = true;
        while (more && front_job_ == &job) more = copy_chunk(job);
        lock.lock();
        if (!more) remove_job(job);
        if (--job.helpers == 0) helper_left_.notify_all();
    }
}

void CopyThreadPool::remove_job(Job& job) {
    jobs_.erase(std::remove(jobs_.begin(), jobs_.end(), &job), jobs_.end());
    front_job_ = jobs_.empty() ? nullptr : jobs_.front();
}

}  // namespace kvferry
