// Gathers a chunk's fragments into a staging buffer, or scatters them from it. NVRTC compiles this at run time.
#include "cuda_kernel.h"

namespace kvferry::cuda {

constexpr unsigned IN_FLIGHT = 8;  // loads by each thread before its first store, to hide the memory's latency

struct alignas(16) Vector {
    uint64_t low, high;
};

// One lane's share of the rows that its whole warp moves. The words of all the rows are dealt out as one sequence, so
// short rows keep as many loads in flight as a long one does.
template <typename Word>
__device__ void move_words(const Rows& rows, uint64_t staged, bool gather, unsigned lane) {
    const unsigned row_words = rows.first.size / sizeof(Word), count = row_words * rows.count;
    const auto word_at = [&](unsigned index, bool in_blocks) {
        if (!in_blocks) return reinterpret_cast<Word*>(staged) + index;
        return reinterpret_cast<Word*>(rows.first.device + index / row_words * rows.stride) + index % row_words;
    };
    for (unsigned first = lane; first < count; first += IN_FLIGHT * WARP) {
        Word words[IN_FLIGHT] = {};
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; ++i)
            if (first + i * WARP < count) words[i] = *word_at(first + i * WARP, gather);
#pragma unroll
        for (unsigned i = 0; i < IN_FLIGHT; ++i)
            if (first + i * WARP < count) *word_at(first + i * WARP, !gather) = words[i];
    }
}

// A misaligned access is fatal to the context, so use the widest word that divides every address and the size.
__device__ inline void move(const Rows& rows, uint64_t staged, bool gather, unsigned lane) {
    const uint64_t bits = staged | rows.first.device | rows.first.size | rows.stride;
    if (bits % sizeof(Vector) == 0)
        move_words<Vector>(rows, staged, gather, lane);
    else if (bits % sizeof(unsigned) == 0)
        move_words<unsigned>(rows, staged, gather, lane);
    else
        move_words<unsigned char>(rows, staged, gather, lane);
}

extern "C" __global__ void __launch_bounds__(THREADS_PER_BLOCK)
    kvferry_move(const __grid_constant__ KernelArguments chunk) {
    const uint64_t in_chunk = blockIdx.x * BYTES_PER_THREAD_BLOCK + threadIdx.x / WARP * TILE;
    const uint64_t begin = chunk.begin + in_chunk;
    if (begin >= chunk.end) return;
    // The kernel never uses a span's host offset, so any readable array can stand in for the shards.
    const Fragment* fragments = reinterpret_cast<const Fragment*>(chunk.fragments);
    const Addresses addresses{fragments, chunk.fragment_count, chunk.heads, chunk.shard_size,
                              chunk.blocks, chunk.blocks};
    Cursor cursor(addresses, begin, begin + TILE < chunk.end ? begin + TILE : chunk.end);
    uint64_t staged = chunk.staging + in_chunk;
    for (Rows rows = cursor.next_rows(); rows.count; rows = cursor.next_rows()) {
        move(rows, staged, chunk.gather, threadIdx.x % WARP);
        staged += rows.count * rows.first.size;
    }
}

}  // namespace kvferry::cuda
