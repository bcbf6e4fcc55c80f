// What the host tells the gather/scatter kernel.
#pragma once

#include "address.h"

namespace kvferry::cuda {

// Four full multiprocessors: 3% of an H100's, and only while a chunk is moved.
constexpr unsigned GRID_SIZE = 4, GRID_THREADS = 1024;

// Block ids travel among the kernel's parameters, which hold 4 KiB, so no table has to outlive a launch.
constexpr uint64_t CHUNK_BLOCKS = 480;

// Positions [begin, end) of `blocks`, and the staging buffer that holds them end to end.
struct Chunk {
    uint64_t fragments;  // the address of a Fragment array on the device
    uint64_t fragment_count, heads, shard_size, begin, end, staging;
    bool gather;  // from the blocks to the staging buffer
    int64_t blocks[CHUNK_BLOCKS];
};

static_assert(sizeof(Chunk) <= 4096);

}  // namespace kvferry::cuda
