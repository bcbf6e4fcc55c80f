// A pool of helper threads, which share large copies with the CPU streams' own threads.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "cpu_copy.h"

namespace kvferry {

class CopyThreadPool {
   public:
    CopyThreadPool(unsigned helpers, CopyFunction copy_function);
    ~CopyThreadPool();

    // Carries out `copy` on the calling thread and any free helpers. A helper drops a store to join a load.
    void run(const Copy& copy);

   private:
    struct Job {
        const Copy& copy;
        std::atomic<uint64_t> next{0};  // The first position that no thread has taken.
        unsigned helpers = 0;           // How many are working on it. Guarded by mutex_.
    };

    bool copy_chunk(Job& job);
    void run_helper();
    void remove_job(Job& job);

    const CopyFunction copy_function_;
    std::mutex mutex_;
    std::condition_variable job_added_, helper_left_;
    std::deque<Job*> jobs_;                 // Loads come before stores.
    std::atomic<Job*> front_job_{nullptr};  // jobs_.front(), for reading without the mutex.
    bool stopping_ = false;
    std::vector<std::thread> helpers_;
};

}  // namespace kvferry
