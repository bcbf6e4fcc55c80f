// The buffer between stream callbacks and the Python dispatcher. Adding to it never takes the GIL.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace kvferry {

struct Completion {
    std::string kind, payload;
    bool failed = false;  // the stream did not get as far as the callback
};

class Completions {
   public:
    void add(Completion completion) {
        std::unique_lock lock(mutex_);
        waiting_.push_back(std::move(completion));
        if (waiting_.size() > 1) return;  // The first one has already woken the dispatcher.
        lock.unlock();
        changed_.notify_one();
    }

    // Everything added so far, in order. Waits while there is nothing, unless woken.
    std::vector<Completion> take() {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return !waiting_.empty() || woken_; });
        if (waiting_.empty()) woken_ = false;
        return std::exchange(waiting_, {});
    }

    // Makes `take` return an empty list once, after everything that has been added is taken.
    void wake() {
        std::lock_guard lock(mutex_);
        woken_ = true;
        changed_.notify_one();
    }

    size_t size() {
        std::lock_guard lock(mutex_);
        return waiting_.size();
    }

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::vector<Completion> waiting_;
    bool woken_ = false;
};

}  // namespace kvferry
