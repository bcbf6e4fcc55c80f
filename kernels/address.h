// Where each byte of a transfer lives. Every back end finds its addresses through this header.
//
// A transfer moves some blocks. Laid end to end, their shards form one run of bytes, and a position in that run
// names one byte on the device and one in the host pool.
#pragma once

#include <cstdint>

namespace kvferry {

// A contiguous range of bytes that every block has, such as one layer's K.
struct Fragment {
    uint64_t address;       // on the device, in block 0
    uint64_t block_stride;  // bytes from this fragment in one block to the same fragment in the next
    uint64_t size;
    uint64_t offset;  // in the shard; fragments are sorted by it and leave no gaps
};

// Bytes that are contiguous on both sides.
struct Span {
    uint64_t device;  // an address
    uint64_t host;    // an offset in the pool
    uint64_t size;
};

struct Addresses {
    const Fragment* fragments;
    uint64_t fragment_count;
    uint64_t shard_size;
    const int64_t* blocks;  // device block ids
    const int64_t* shards;  // for each block, the pool offset of this rank's shard
};

// Yields, in order, the spans that cover positions [begin, end).
class Cursor {
   public:
    Cursor(const Addresses& addresses, uint64_t begin, uint64_t end)
        : addresses_(addresses), remaining_(end - begin), block_(begin / addresses.shard_size) {
        // Binary search for the fragment that holds position `begin`.
        const uint64_t offset = begin % addresses_.shard_size;
        for (uint64_t beyond = addresses_.fragment_count; beyond - fragment_ > 1;) {
            const uint64_t middle = (fragment_ + beyond) / 2;
            if (addresses_.fragments[middle].offset <= offset)
                fragment_ = middle;
            else
                beyond = middle;
        }
        skip_ = offset - addresses_.fragments[fragment_].offset;
    }

    // The next span; its size is 0 once there is none.
    Span next() {
        if (remaining_ == 0) return {0, 0, 0};
        const Fragment& fragment = addresses_.fragments[fragment_];
        const uint64_t rest = fragment.size - skip_;
        const Span span{fragment.address + addresses_.blocks[block_] * fragment.block_stride + skip_,
                        addresses_.shards[block_] + fragment.offset + skip_, rest < remaining_ ? rest : remaining_};
        remaining_ -= span.size;
        skip_ = 0;
        if (++fragment_ == addresses_.fragment_count) fragment_ = 0, ++block_;
        return span;
    }

   private:
    Addresses addresses_;
    uint64_t remaining_, block_, fragment_ = 0, skip_;
};

}  // namespace kvferry
