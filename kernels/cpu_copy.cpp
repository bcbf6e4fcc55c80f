#include "cpu_copy.h"

#include <cstring>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvferry {
namespace {

constexpr uint64_t kCacheLine = 64;
constexpr uint64_t kBurst = 256;  // below this, the partial lines at the ends cost more than streaming saves
constexpr uint64_t kLookahead = 1024;

// Each of these writes one aligned cache line with non-temporal stores, which saves reading the line first.
struct Portable {
    static void line(char* to, const char* from) { std::memcpy(to, from, kCacheLine); }
    static void fence() {}
};

#if defined(__x86_64__)
struct Sse2 {
    static void line(char* to, const char* from) {
        for (uint64_t at = 0; at < kCacheLine; at += 16)
            _mm_stream_si128((__m128i*)(to + at), _mm_loadu_si128((const __m128i*)(from + at)));
    }
    static void fence() { _mm_sfence(); }
};

struct Avx2 : Sse2 {
    __attribute__((target("avx2"))) static void line(char* to, const char* from) {
        for (uint64_t at = 0; at < kCacheLine; at += 32)
            _mm256_stream_si256((__m256i*)(to + at), _mm256_loadu_si256((const __m256i*)(from + at)));
    }
};

struct Avx512 : Sse2 {
    __attribute__((target("avx512f"))) static void line(char* to, const char* from) {
        _mm512_stream_si512((__m512i*)to, _mm512_loadu_si512(from));
    }
};
#elif defined(__aarch64__)
struct Neon {
    static void line(char* to, const char* from) {
        for (uint64_t at = 0; at < kCacheLine; at += 32) {
            const uint8x16_t low = vld1q_u8((const uint8_t*)from + at), high = vld1q_u8((const uint8_t*)from + at + 16);
            asm volatile("stnp %q0, %q1, [%2]" : : "w"(low), "w"(high), "r"(to + at) : "memory");
        }
    }
    static void fence() { asm volatile("dmb ish" : : : "memory"); }
};
#endif

struct Move {
    char* to;
    const char* from;
    uint64_t size;
};

inline Move to_move(const Copy& copy, const Span& span) {
    char *device = reinterpret_cast<char*>(span.device), *host = reinterpret_cast<char*>(copy.memory->pool + span.host);
    return copy.to_host ? Move{host, device, span.size} : Move{device, host, span.size};
}

// A quarter of the range that is being copied. A single sequence of reads stalls at the start of every fragment and
// page, so four sequences are interleaved.
struct Subrange {
    Subrange(const Copy& copy, uint64_t begin, uint64_t end) : cursor(copy.addresses(), begin, end) {
        current = to_move(copy, cursor.next()), next = to_move(copy, cursor.next());
    }

    Cursor cursor;
    Move current, next;
};

// Copies about kBurst bytes of a subrange. Returns false if nothing was left.
template <class InstructionSet>
inline bool copy_burst(const Copy& copy, Subrange& subrange) {
    auto& [to, from, size] = subrange.current;
    if (size == 0) return false;
    uint64_t moved = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
    if (size < kBurst + moved) {
        std::memcpy(to, from, moved = size);
    } else {
        if (moved) std::memcpy(to, from, moved);
        // The hardware prefetcher cannot predict where the next fragment is, so these prefetches run on into it.
        const char* ahead = size > kLookahead ? from + kLookahead : subrange.next.from + (kLookahead - size);
        for (uint64_t at = 0; at < kBurst; at += kCacheLine) {
            __builtin_prefetch(ahead + at, 0, 2);
            InstructionSet::line(to + moved + at, from + moved + at);
        }
        moved += kBurst;
    }
    to += moved, from += moved, size -= moved;
    if (size == 0) {
        subrange.current = std::exchange(subrange.next, to_move(copy, subrange.cursor.next()));
        __builtin_prefetch(subrange.next.from);
    }
    return true;
}

template <class InstructionSet>
inline void move_in_quarters(const Copy& copy, uint64_t begin, uint64_t end) {
    // An odd number of bursts. Sequences that are a power of two apart compete for the same sets of the cache, which
    // halves the speed on AMD's Zen 3.
    const uint64_t bursts = (end - begin) / 4 / kBurst, quarter = (bursts ? (bursts - 1) | 1 : 0) * kBurst;
    Subrange subranges[] = {{copy, begin, begin + quarter},
                            {copy, begin + quarter, begin + 2 * quarter},
                            {copy, begin + 2 * quarter, begin + 3 * quarter},
                            {copy, begin + 3 * quarter, end}};
    for (bool more = true; more;) {
        more = false;
        for (Subrange& subrange : subranges) more |= copy_burst<InstructionSet>(copy, subrange);
    }
}

template <class InstructionSet>
inline void copy_row(const Move& move) {
    uint64_t at = 0;
    if (reinterpret_cast<uintptr_t>(move.to) % kCacheLine == 0)
        for (; at + kCacheLine <= move.size; at += kCacheLine) InstructionSet::line(move.to + at, move.from + at);
    if (at < move.size) std::memcpy(move.to + at, move.from + at, move.size - at);
}

// Where heads alternate, going through one head at a time would read a few lines from each page of device memory and
// come back to it for the next head. This follows the device's order instead: each row of the first head, and then
// the same row of the others. The range therefore stands for the same fraction of every head.
template <class InstructionSet>
inline void move_across_heads(const Copy& copy, uint64_t begin, uint64_t end) {
    const uint64_t heads = copy.memory->heads, head_size = copy.memory->shard_size / heads;
    Addresses first_head = copy.addresses();
    first_head.heads = 1, first_head.shard_size = head_size;
    for (Cursor cursor(first_head, begin / heads, end / heads);;) {
        const uint64_t head_stride = cursor.fragment().head_stride;
        Span span = cursor.next();
        if (span.size == 0) return;
        for (uint64_t head = 0; head < heads; ++head, span.device += head_stride, span.host += head_size)
            copy_row<InstructionSet>(to_move(copy, span));
    }
}

template <class InstructionSet>
inline void move_range(const Copy& copy, uint64_t begin, uint64_t end) {
    if (copy.memory->heads_alternate)
        move_across_heads<InstructionSet>(copy, begin, end);
    else
        move_in_quarters<InstructionSet>(copy, begin, end);
    InstructionSet::fence();
}

#if defined(__x86_64__)
__attribute__((target("avx2"), flatten)) void move_avx2(const Copy& copy, uint64_t begin, uint64_t end) {
    move_range<Avx2>(copy, begin, end);
}

__attribute__((target("avx512f"), flatten)) void move_avx512(const Copy& copy, uint64_t begin, uint64_t end) {
    move_range<Avx512>(copy, begin, end);
}
#endif

std::vector<std::pair<std::string, CopyFunction>> supported() {
    std::vector<std::pair<std::string, CopyFunction>> functions;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f")) functions.emplace_back("avx512", move_avx512);
    if (__builtin_cpu_supports("avx2")) functions.emplace_back("avx2", move_avx2);
    functions.emplace_back("sse2", move_range<Sse2>);
#elif defined(__aarch64__)
    functions.emplace_back("neon", move_range<Neon>);
#endif
    functions.emplace_back("portable", move_range<Portable>);
    return functions;
}

}  // namespace

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const auto& entry : supported()) names.push_back(entry.first);
    return names;
}

CopyFunction copy_function(const std::string& instruction_set) {
    for (const auto& [name, function] : supported())
        if (name == instruction_set) return function;
    throw std::invalid_argument("this processor has no instruction set named " + instruction_set);
}

}  // namespace kvferry
