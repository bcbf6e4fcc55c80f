// Turns the chunks of one direction, stores or loads, into work on the driver's streams.
//
//   direct        blocks <----------------- DMA -----------------> pool
//   staged        blocks <-- kernel --> staging buffers <- DMA --> pool
//
// DMA alternates between two streams, a piece at a time. The GPU's copy engine stays with a stream for as long as that
// stream has work ready, so without these changes the engine's own small copies would wait for the whole transfer.
//
// Each staging buffer has a stream for its kernels. A model that fills the GPU lets in about one launch for each stream
// between two of its own kernels, so the buffers are large and fill side by side.
//
// Host functions have a stream too, because one blocks its stream until the driver's thread has run it.
#pragma once

#include "cuda_chunk.h"
#include "cuda_gpu.h"

namespace kvferry::cuda {

struct Sizes {
    uint64_t chunk;      // the most bytes in a chunk, and the size of a staging buffer
    uint64_t dma_piece;  // the most bytes that DMA moves before it lets the engine's copies in
    unsigned buffers;
};

// Every call needs a Gpu::Scope. After a call throws, `synchronize` makes the pipeline usable again.
// One thread issues chunks, and any thread may call `open_staging`.
class Pipeline {
   public:
    Pipeline(std::shared_ptr<Gpu> gpu, bool to_host, Sizes sizes);

    // Allocates the staging buffers unless they exist, and returns the bytes that this call allocated.
    uint64_t open_staging();

    // Starts the chunk, and has the driver call `function` once it and all earlier chunks are done.
    void issue(const Route& route, const Chunk& chunk, void (*function)(void*), void* argument);

    // Throws if the context has failed.
    void check() const;

    // Waits until no work is left, whether it ends or dies with the context.
    void synchronize();

    void close();

   private:
    struct Buffer {
        Pointer address;
        DriverStream kernels;
        Event last_use;
    };

    DriverStream open_stream();
    Event stage(const Route& route, const Chunk& chunk);
    void launch_kernel(const Route& route, const Chunk& chunk, const Buffer& buffer) const;
    void transfer(const Route& route, const Chunk& chunk, const Addresses& addresses);
    void transfer_piece(const Route& route, Cursor cursor, bool merge);
    void flush(bool batched);

    const std::shared_ptr<Gpu> gpu_;
    const Driver& driver_;
    const bool to_host_;
    const Sizes sizes_;

    std::mutex mutex_;  // guards streams_ and staging_
    std::vector<DriverStream> streams_;
    Pointer staging_ = 0;

    DriverStream dma_ = nullptr, other_dma_ = nullptr, callbacks_ = nullptr;
    Event last_piece_ = nullptr;
    std::vector<Buffer> buffers_;
    size_t next_buffer_ = 0;
    std::vector<Pointer> device_, host_;  // with lengths_, the DMA that is not yet handed to the driver
    std::vector<size_t> lengths_;
};

}  // namespace kvferry::cuda
