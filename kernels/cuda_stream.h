// The GPU's stream: a queue of one rank's copies and callbacks. A scheduler carries them out.
#pragma once

#include "cuda_scheduler.h"

namespace kvferry::cuda {

class Stream {
   public:
    // See Route for the arguments. Staged copies need the GPU's kernel. Calls the driver.
    Stream(std::shared_ptr<Scheduler> scheduler, std::shared_ptr<const Memory> memory, uint64_t pin_size, bool staged,
           bool batched);
    ~Stream() { close(); }

    // The caller has pinned the pieces of the pool that `copy` touches.
    void copy(Copy copy);

    // Adds `completion` once all earlier work has ended. It is marked failed if a copy since the last launch failed.
    void launch(std::shared_ptr<Completions> completions, Completion completion);

    // Waits for the work given so far, and refuses any more. A copy that still waits for the engine fails.
    void close();

    uint64_t staging_size = 0;  // the bytes of staging buffers that were allocated when this stream was opened

   private:
    void submit(Work work);

    const std::shared_ptr<Scheduler> scheduler_;
    const std::shared_ptr<Lane> lane_ = std::make_shared<Lane>();
    std::mutex mutex_;
    bool has_work_ = false, closed_ = false;
    std::once_flag drained_;
};

}  // namespace kvferry::cuda
