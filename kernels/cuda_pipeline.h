// Turns copies into work on three of the driver's streams.
//
//   direct        blocks <------------------ DMA ------------------> pool
//   staged        blocks <-- kernel --> two staging buffers <- DMA -> pool
//
// Kernels and DMA have a stream each, so one buffer fills while the other empties. Host functions have the third,
// because a host function blocks its stream until the driver's thread has run it.
#pragma once

#include "copy.h"
#include "cuda_gpu.h"

namespace kvferry::cuda {

struct Method {
    bool staged, batched;
};

// Every call needs a Gpu::Scope. After a call throws, `synchronize` makes the pipeline usable again.
class Pipeline {
   public:
    // The pool is pinned in pieces of `pin_size`. Staged copies need a `buffer_size` above 0, and the GPU's kernel.
    Pipeline(std::shared_ptr<Gpu> gpu, std::shared_ptr<const Memory> memory, uint64_t pin_size, uint64_t buffer_size);

    // The caller has recorded all the events of `copy.after`, if there is one.
    void copy(const Copy& copy, Method method);

    // Has the driver call `function` once the copies so far are done.
    void launch_host_function(void (*function)(void*), void* argument);

    // Throws if the context has failed.
    void check() const;

    // Waits until no work is left, whether it ends or dies with the context.
    void synchronize() const;

    void close();

   private:
    struct Buffer {
        Pointer address = 0;
        Event filled = nullptr, emptied = nullptr;
    };

    void open();
    void stage(const Copy& copy, uint64_t begin, uint64_t end, bool batched);
    void transfer(Cursor cursor, bool merge, bool to_host, bool batched);
    void flush(bool to_host, bool batched);
    void wait_for_stream(DriverStream waiting, DriverStream awaited, Event event) const;

    const std::shared_ptr<Gpu> gpu_;
    const Driver& driver_;
    const std::shared_ptr<const Memory> memory_;
    const uint64_t pin_size_, buffer_size_;
    DriverStream dma_ = nullptr, kernels_ = nullptr, callbacks_ = nullptr;
    Event done_ = nullptr;
    Pointer allocation_ = 0, fragments_ = 0;
    Buffer buffers_[2];
    unsigned next_buffer_ = 0;
    std::vector<Pointer> device_, host_;  // with sizes_, the DMA that is not yet handed to the driver
    std::vector<size_t> sizes_;
};

}  // namespace kvferry::cuda
