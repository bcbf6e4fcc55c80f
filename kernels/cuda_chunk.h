// The unit in which copies are given to the GPU: a part of a long copy, or several short copies of one stream.
#pragma once

#include <algorithm>

#include "copy.h"
#include "cuda_driver.h"
#include "cuda_kernel.h"

namespace kvferry::cuda {

// How one stream's copies travel.
struct Route {
    std::shared_ptr<const Memory> memory;
    uint64_t pin_size;      // The pool is pinned in pieces of this size.
    bool staged, batched;   // through the kernel and a staging buffer; with many DMAs in one driver call
    Pointer fragments = 0;  // the kernel's copy of the memory's fragments, if staged
};

// Positions [begin, end) of `blocks`.
struct Chunk {
    uint64_t size() const { return end - begin; }

    // Adds as much of `copy` as fits, starting at `position`, and returns how many bytes that is.
    // Only an empty chunk may start inside a copy, and nothing may follow a copy that did not fit.
    uint64_t append(const Copy& copy, uint64_t position, uint64_t max_size) {
        const uint64_t shard_size = copy.memory->shard_size, first = position / shard_size;
        if (blocks.empty()) begin = end = position % shard_size;
        const uint64_t added = std::min({copy.size() - position, max_size - size(), CHUNK_BLOCKS * shard_size - end});
        const uint64_t beyond = (position + added + shard_size - 1) / shard_size;
        blocks.insert(blocks.end(), copy.blocks.begin() + first, copy.blocks.begin() + beyond);
        shards.insert(shards.end(), copy.shards.begin() + first, copy.shards.begin() + beyond);
        end += added;
        return added;
    }

    std::vector<int64_t> blocks, shards;
    uint64_t begin = 0, end = 0;
};

}  // namespace kvferry::cuda
