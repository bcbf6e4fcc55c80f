// The GPU's stream. Its own thread makes every driver call, so callers never block and need not drop the GIL.
// That thread also watches the context, because the driver drops host functions after an error.
#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <thread>
#include <variant>

#include "completions.h"
#include "cuda_pipeline.h"

namespace kvferry::cuda {

class Stream {
   public:
    // See Pipeline for the sizes. Calls the driver.
    Stream(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Memory> memory, uint64_t pin_size, uint64_t buffer_size);
    ~Stream() { close(); }

    // The caller has pinned the pieces of the pool that `copy` touches.
    void copy(Copy copy, Method method);

    // Adds `completion` once all earlier work has ended. It is marked failed if a copy since the last launch failed.
    void launch(std::shared_ptr<Completions> completions, Completion completion);

    // For the latest completion, the time from the start of the copy before it.
    double seconds() const;

    // Finishes the work given so far, frees the staging buffers, and refuses any more.
    void close();

   private:
    using Clock = std::chrono::steady_clock;
    struct Transfer {
        Copy copy;
        Method method;
    };
    struct Callback {
        std::shared_ptr<Completions> completions;
        Completion completion;
        Clock::time_point start;
    };
    // Callbacks that the driver holds, oldest first. Each keeps this alive, because it may run after the stream closes.
    struct PendingCallbacks {
        std::mutex mutex;
        std::deque<Callback> callbacks;
        uint64_t ended = 0;  // how many have left `callbacks`
        Clock::duration latest{};

        void complete_oldest(bool failed);
    };
    struct CallbackHandle {
        std::shared_ptr<PendingCallbacks> pending;
        uint64_t number;
    };
    using Work = std::variant<Transfer, Callback>;

    static void host_function(void* handle);
    void enqueue(Work work);
    void serve();
    void run(Transfer& transfer);
    void run(Callback& callback);
    bool has_pending_callbacks() const;
    void drain();

    const std::shared_ptr<Gpu> gpu_;
    const std::shared_ptr<const Memory> memory_;
    const bool can_stage_;
    const std::shared_ptr<PendingCallbacks> pending_ = std::make_shared<PendingCallbacks>();

    // Only the stream's thread uses these.
    std::optional<Pipeline> pipeline_;
    Clock::time_point start_;
    bool failed_ = false;  // since the last launch

    std::mutex mutex_;
    std::condition_variable changed_;
    std::deque<Work> queue_;
    bool closing_ = false, closed_ = false;
    std::once_flag joined_;
    std::thread thread_;
};

}  // namespace kvferry::cuda
