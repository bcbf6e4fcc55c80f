// What the host tells the gather/scatter kernel.
#pragma once

#include "address.h"

namespace kvferry::cuda {

// Each warp moves one tile and ends. Such small, brief thread blocks fit into whatever room the model's kernels leave.
constexpr unsigned WARP = 32, THREADS_PER_BLOCK = 256;
constexpr uint64_t TILE = 4096, BYTES_PER_THREAD_BLOCK = THREADS_PER_BLOCK / WARP * TILE;

// Block ids travel among the kernel's parameters, which hold 4 KiB, so no table has to outlive a launch.
constexpr uint64_t CHUNK_BLOCKS = 480;

// Positions [begin, end) of `blocks`, and the staging buffer that holds them end to end.
struct KernelArguments {
    uint64_t fragments;  // the address of a Fragment array on the device
    uint64_t fragment_count, heads, shard_size, begin, end, staging;
    bool gather;  // from the blocks to the staging buffer
    int64_t blocks[CHUNK_BLOCKS];
};

static_assert(sizeof(KernelArguments) <= 4096);

}  // namespace kvferry::cuda
