// Where each byte of a transfer lives. Every back end finds its addresses through this header.
//
// A transfer moves some blocks. Laid end to end, their shards form one run of bytes, and a position in that run
// names one byte on the device and one in the host pool.
//
// A shard is its heads end to end, a head is its fragments, and a fragment is its rows. A layout that does not tell
// heads apart has one head.
#pragma once

#include <cstdint>

namespace kvferry {

// Evenly spaced rows of bytes that every head of every block has. One layer's K may be a single row, or a row for
// each token if the other heads lie between the tokens.
struct Fragment {
    uint64_t address;  // on the device, of the first row of the first head of block 0
    uint64_t block_stride, row_size, rows, row_stride, head_stride;
    uint64_t offset;  // in the head; fragments are sorted by it and leave no gaps
};

// Bytes that are contiguous on both sides.
struct Span {
    uint64_t device;  // an address
    uint64_t host;    // an offset in the pool
    uint64_t size;
};

// Spans of one size, which follow each other in the pool and are `stride` bytes apart on the device.
struct Rows {
    Span first;
    uint64_t count, stride;
};

struct Addresses {
    const Fragment* fragments;
    uint64_t fragment_count;
    uint64_t heads, shard_size;
    const int64_t* blocks;  // device block ids
    const int64_t* shards;  // for each block, the pool offset of this rank's shard
};

// Yields, in order, the spans that cover positions [begin, end).
class Cursor {
   public:
    Cursor(const Addresses& addresses, uint64_t begin, uint64_t end)
        : addresses_(addresses), remaining_(end - begin), block_(begin / addresses.shard_size) {
        const uint64_t in_shard = begin - block_ * addresses_.shard_size;
        head_size_ = addresses_.shard_size / addresses_.heads;
        head_ = in_shard / head_size_;
        const uint64_t offset = in_shard - head_ * head_size_;
        // Binary search for the fragment that holds position `begin`.
        for (uint64_t beyond = addresses_.fragment_count; beyond - fragment_ > 1;) {
            const uint64_t middle = (fragment_ + beyond) / 2;
            if (addresses_.fragments[middle].offset <= offset)
                fragment_ = middle;
            else
                beyond = middle;
        }
        row_ = (offset - fragment().offset) / fragment().row_size;
        skip_ = offset - fragment().offset - row_ * fragment().row_size;
    }

    // The fragment of the next span.
    const Fragment& fragment() const { return addresses_.fragments[fragment_]; }

    // The next span; its size is 0 once there is none.
    Span next() { return take(1).first; }

    // As many of the next spans as are whole rows of one fragment, or else just the next span.
    Rows next_rows() {
        const uint64_t rest = fragment().rows - row_, row_size = fragment().row_size;
        if (skip_ || remaining_ < row_size) return take(1);
        return take(rest * row_size <= remaining_ ? rest : remaining_ / row_size);
    }

   private:
    Rows take(uint64_t count) {
        if (remaining_ == 0) return {{0, 0, 0}, 0, 0};
        const Fragment& from = fragment();
        const uint64_t block = from.address + addresses_.blocks[block_] * from.block_stride;
        const uint64_t rest = from.row_size - skip_;
        const Span first{block + head_ * from.head_stride + row_ * from.row_stride + skip_,
                         addresses_.shards[block_] + head_ * head_size_ + from.offset + row_ * from.row_size + skip_,
                         rest < remaining_ ? rest : remaining_};
        remaining_ -= count * first.size;
        skip_ = 0;
        if ((row_ += count) == from.rows) row_ = 0, ++fragment_;
        if (fragment_ == addresses_.fragment_count) fragment_ = 0, ++head_;
        if (head_ == addresses_.heads) head_ = 0, ++block_;
        return {first, count, from.row_stride};
    }

    Addresses addresses_;
    uint64_t remaining_, head_size_;
    uint64_t block_, head_, fragment_ = 0, row_, skip_;
};

}  // namespace kvferry
