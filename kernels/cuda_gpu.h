// One GPU, reached through the primary context that the engine also uses.
#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda_driver.h"

namespace kvferry::cuda {

// Any thread may call any method, but none while holding the GIL: the driver can block.
class Gpu {
   public:
    // While a Scope exists, its thread may call the driver for this GPU, even as another thread captures a graph.
    // It never throws: if the context is unusable, the calls made inside it say so.
    class Scope {
       public:
        explicit Scope(const Gpu& gpu);
        Scope(const Scope&) = delete;
        ~Scope();

       private:
        const Driver& driver_;
        int capture_mode_ = STREAM_CAPTURE_MODE_RELAXED;
        bool pushed_, relaxed_;
    };

    Gpu(const std::string& library, int ordinal);
    Gpu(const Gpu&) = delete;
    ~Gpu() { close(); }

    int architecture() const;  // 90 for sm_90
    std::string bus_id() const;
    bool can_batch() const;

    // Loads cuda_kernel.cu, compiled. Call it at most once, before a staged stream is opened.
    void load_kernel(const std::string& image);
    Function kernel() const { return kernel_; }

    DriverStream open_stream() const;  // It needs a Scope.
    Pointer allocate(uint64_t size) const;
    Pointer upload(const void* data, uint64_t size) const;  // Allocates a copy of the data.
    void free(Pointer address) const;
    void pin(uint64_t address, uint64_t size) const;
    void unpin(uint64_t address) const;

    // Events are kept for reuse, so that releasing one makes no driver call. Acquiring one needs a Scope.
    Event acquire_event();
    void release_event(Event event);

    // Why a stream last failed.
    void set_failure(const std::string& failure);
    std::string failure();

    // The caller has closed every scheduler.
    void close();

    const Driver driver;

   private:
    int attribute(int which) const;

    int device_ = 0;
    Context context_ = nullptr;
    Module module_ = nullptr;
    Function kernel_ = nullptr;
    std::mutex mutex_;
    std::vector<Event> events_, spare_events_;
    std::string failure_;
};

// An event in each of the engine's compute streams, which a copy waits for. One thread uses it at a time.
class ComputeFence {
   public:
    // Records an event in each stream now. A stream where that is not possible is left for later.
    ComputeFence(std::shared_ptr<Gpu> gpu, const std::vector<uint64_t>& streams);
    ComputeFence(const ComputeFence&) = delete;
    ~ComputeFence();

    // Whether the engine's streams have reached the events. Throws if they never will, or if one of the streams has
    // been captured into a graph for too long to record its event. Needs a Scope.
    bool has_passed();

   private:
    bool record();
    bool capturing(DriverStream stream) const;

    const std::shared_ptr<Gpu> gpu_;
    std::vector<DriverStream> streams_;
    std::vector<Event> events_;
    size_t recorded_ = 0, passed_ = 0;
    const std::chrono::steady_clock::time_point made_ = std::chrono::steady_clock::now();
};

}  // namespace kvferry::cuda
