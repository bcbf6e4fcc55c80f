// One transfer between a rank's blocks and the host pool, checked against the bounds of both.
#pragma once

#include <array>
#include <memory>
#include <stdexcept>
#include <vector>

#include "address.h"

namespace kvferry {

namespace cuda {
class ComputeFence;
}

// A rank's device memory and its mapping of the pool. Python keeps both alive while any stream uses them.
struct Memory {
    using FragmentSpec = std::array<uint64_t, 6>;  // the fields of a Fragment, without its offset

    Memory(const std::vector<FragmentSpec>& fragment_specs, uint64_t heads, uint64_t block_count, uint64_t pool,
           uint64_t pool_size)
        : heads(heads), block_count(block_count), pool(pool), pool_size(pool_size) {
        uint64_t head_size = 0;
        for (const auto& [address, block_stride, row_size, rows, row_stride, head_stride] : fragment_specs) {
            if (row_size == 0 || rows == 0) throw std::invalid_argument("a fragment is empty");
            fragments.push_back({address, block_stride, row_size, rows, row_stride, head_stride, head_size});
            head_size += rows * row_size;
            heads_alternate |= heads > 1 && rows > 1 && head_stride < row_stride;
        }
        shard_size = heads * head_size;
        if (shard_size == 0) throw std::invalid_argument("a block has no fragments or no heads");
    }

    Addresses addresses(const std::vector<int64_t>& blocks, const std::vector<int64_t>& shards) const {
        return {fragments.data(), fragments.size(), heads, shard_size, blocks.data(), shards.data()};
    }

    std::vector<Fragment> fragments;
    uint64_t heads, shard_size, block_count, pool, pool_size;
    bool heads_alternate = false;  // on the device, the other heads lie between the rows of one
};

struct Copy {
    // `shard_offset` is where this rank's shard starts in each of `pages`.
    Copy(std::shared_ptr<const Memory> rank_memory, std::vector<int64_t> block_ids, std::vector<int64_t> pages,
         uint64_t shard_offset, bool to_host)
        : memory(std::move(rank_memory)), blocks(std::move(block_ids)), shards(std::move(pages)), to_host(to_host) {
        if (blocks.size() != shards.size()) throw std::invalid_argument("blocks and pages differ in number");
        for (const int64_t block : blocks)
            if (static_cast<uint64_t>(block) >= memory->block_count)
                throw std::invalid_argument("a block id is out of range");
        for (int64_t& shard : shards) {
            if (shard < 0 || shard_offset > memory->pool_size ||
                shard + shard_offset + memory->shard_size > memory->pool_size)
                throw std::invalid_argument("a page lies outside the pool");
            shard += shard_offset;
        }
    }

    uint64_t size() const { return blocks.size() * memory->shard_size; }

    Addresses addresses() const { return memory->addresses(blocks, shards); }

    std::shared_ptr<const Memory> memory;
    std::vector<int64_t> blocks, shards;
    bool to_host;
    // If set, the copy waits for this work of the engine's before it touches the blocks.
    std::shared_ptr<cuda::ComputeFence> after;
};

}  // namespace kvferry
