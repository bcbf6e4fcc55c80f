// The copy that writes one column of the pool's record, which has a row for each page.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>

namespace kvferry {

// Copies one item of `width` bytes to the start of each page's row. `pages` are packed 64-bit offsets, and the row of a
// page is its offset divided by `page_size`. `items` has one item for each page, or a single one for them all.
inline void scatter(char* rows, size_t rows_size, size_t row_size, std::string_view pages, uint64_t page_size,
                    std::string_view items, size_t width) {
    const size_t count = pages.size() / sizeof(uint64_t), step = items.size() == width ? 0 : width;
    if (!page_size || !row_size || width > rows_size || (step && items.size() != count * width)) {
        throw std::invalid_argument("scatter needs one item for each page, or one for all");
    }
    const uint64_t last_row = (rows_size - width) / row_size;
    for (size_t i = 0; i < count; ++i) {
        uint64_t offset;
        std::memcpy(&offset, pages.data() + i * sizeof offset, sizeof offset);
        if (offset / page_size > last_row) throw std::out_of_range("a page lies beyond the last row");
        std::memcpy(rows + offset / page_size * row_size, items.data() + i * step, width);
    }
}

}  // namespace kvferry
