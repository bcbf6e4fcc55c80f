// Gathers a chunk's fragments into a staging buffer, or scatters them from it. NVRTC compiles this at run time.
#include "cuda_chunk.h"

namespace kvferry::cuda {

constexpr unsigned WARP = 32;
constexpr unsigned IN_FLIGHT = 4;  // loads by each thread before its first store, to hide the memory's latency
constexpr uint64_t TILE = 8192;    // bytes that a warp moves for each search of the fragments

struct alignas(16) Vector {
    uint64_t low, high;
};

// One lane's share of a copy that its whole warp makes.
template <typename Word>
__device__ void move_words(uint64_t to, uint64_t from, unsigned size, unsigned lane) {
    Word* target = reinterpret_cast<Word*>(to);
    const Word* source = reinterpret_cast<const Word*>(from);
    const unsigned count = size / sizeof(Word);
    for (unsigned first = lane; first < count; first += IN_FLIGHT * WARP) {
        Word words[IN_FLIGHT] = {};
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; ++i)
            if (first + i * WARP < count) words[i] = source[first + i * WARP];
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; ++i)
            if (first + i * WARP < count) target[first + i * WARP] = words[i];
    }
}

// A misaligned access is fatal to the context, so use the widest word that divides both addresses and the size.
__device__ inline void move(uint64_t to, uint64_t from, unsigned size, unsigned lane) {
    const uint64_t bits = to | from | size;
    if (bits % sizeof(Vector) == 0)
        move_words<Vector>(to, from, size, lane);
    else if (bits % sizeof(unsigned) == 0)
        move_words<unsigned>(to, from, size, lane);
    else
        move_words<unsigned char>(to, from, size, lane);
}

extern "C" __global__ void __launch_bounds__(GRID_THREADS) kvferry_move(const __grid_constant__ Chunk chunk) {
    // The kernel never uses a span's host offset, so any readable array can stand in for the shards.
    const Addresses addresses{reinterpret_cast<const Fragment*>(chunk.fragments), chunk.fragment_count,
                              chunk.shard_size, chunk.blocks, chunk.blocks};
    const unsigned warp = threadIdx.x / WARP * gridDim.x + blockIdx.x, warps = blockDim.x / WARP * gridDim.x;
    for (uint64_t tile = chunk.begin + warp * TILE; tile < chunk.end; tile += warps * TILE) {
        Cursor cursor(addresses, tile, tile + TILE < chunk.end ? tile + TILE : chunk.end);
        uint64_t staged = chunk.staging + (tile - chunk.begin);
        for (Span span = cursor.next(); span.size; staged += span.size, span = cursor.next())
            move(chunk.gather ? staged : span.device, chunk.gather ? span.device : staged, span.size,
                 threadIdx.x % WARP);
    }
}

}  // namespace kvferry::cuda
