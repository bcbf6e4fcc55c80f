// Shares one direction of a GPU's link, stores or loads, among all the streams of a process.
//
// Its thread makes every driver call, so callers never block and need not drop the GIL. The thread takes a chunk from
// each stream in turn, and gives the driver only a few at a time, so a short copy soon passes a long one. A copy that
// waits for the engine's kernels waits here and not on the device, where it would hold up the other streams.
#pragma once

#include <atomic>
#include <chrono>
#include <deque>
#include <optional>
#include <thread>
#include <variant>

#include "completions.h"
#include "cuda_pipeline.h"

namespace kvferry::cuda {

struct Callback {
    std::shared_ptr<Completions> completions;
    Completion completion;
};

using Work = std::variant<Copy, Callback>;

// One stream's place in the scheduler.
struct Lane {
    Route route;
    std::atomic<bool> closing = false;  // Copies that still wait for the engine then fail.

    // Only the scheduler's thread uses these.
    std::deque<Work> queue;
    uint64_t position = 0;  // in the copy at the front
    bool failed = false;    // since the last callback
};

class Scheduler {
   public:
    // Calls the driver.
    Scheduler(std::shared_ptr<Gpu> gpu, bool to_host, Sizes sizes);
    ~Scheduler() { close(); }

    // See Pipeline. Needs a Gpu::Scope.
    uint64_t open_staging() { return pipeline_->open_staging(); }

    void submit(std::shared_ptr<Lane> lane, Work work);

    // Finishes the work given so far, and frees the driver's streams and the staging buffers.
    void close();

    const std::shared_ptr<Gpu> gpu;
    const bool to_host;

   private:
    // A chunk that the driver holds, and the callbacks that wait for it.
    struct Issued {
        std::shared_ptr<Lane> lane;
        std::vector<Callback> callbacks;
        bool ends_with_copy = false;  // The callback of its last copy is still to come.
    };
    // What the threads share. Each host function keeps this alive, because it may run after the scheduler has closed.
    struct State {
        std::mutex mutex;
        std::condition_variable changed;
        std::vector<std::pair<std::shared_ptr<Lane>, Work>> submitted;
        std::deque<Issued> issued;  // oldest first
        uint64_t ended = 0;         // how many have left `issued`
        bool has_news = false, closing = false;

        void complete_oldest(bool failed);
    };
    struct HostFunctionArgument {
        std::shared_ptr<State> state;
        uint64_t number;
    };

    static void host_function(void* argument);
    void serve();
    bool wait_for_news(std::unique_lock<std::mutex>& lock);
    bool has_room() const;
    bool issue_next();
    void take(Lane& lane, Chunk& chunk, Issued& issued);
    bool must_wait(Lane& lane, const Copy& copy);
    void fail_issued();

    const Sizes sizes_;
    const std::shared_ptr<State> state_ = std::make_shared<State>();
    std::optional<Pipeline> pipeline_;
    std::deque<std::shared_ptr<Lane>> turns_;  // the lanes that have work; only the thread uses this
    std::once_flag joined_;
    std::thread thread_;
};

}  // namespace kvferry::cuda
