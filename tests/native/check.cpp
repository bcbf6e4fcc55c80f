// The copies and the hash without Python, for a processor that is only emulated.
#include <algorithm>
#include <cstdio>
#include <random>

#include "chain.h"
#include "cpu_stream.h"

using namespace kvferry;

// Stores three blocks of two rows each, and loads them into the other three.
static bool round_trips(const std::string& instruction_set, uint64_t size) {
    std::vector<unsigned char> device(12 * size), pool(6 * size + 1);
    std::generate(device.begin(), device.end(), std::mt19937(size));
    std::vector<unsigned char> expected = device;
    for (const uint64_t plane : {uint64_t{0}, 6 * size})
        std::copy_n(&expected[plane], 3 * size, &expected[plane + 3 * size]);

    const auto address = reinterpret_cast<uint64_t>(device.data());
    const std::vector<Memory::FragmentSpec> fragment_specs{{address, size, size, 2, 6 * size, 0}};
    const auto memory =
        std::make_shared<Memory>(fragment_specs, 1, 6, reinterpret_cast<uint64_t>(pool.data()), pool.size());
    const std::vector<int64_t> pages{int64_t(4 * size), 0, int64_t(2 * size)};
    CpuStream stream(std::make_shared<CopyThreadPool>(2, copy_function(instruction_set)));
    stream.copy(Copy(memory, {0, 1, 2}, pages, 1, true));
    stream.copy(Copy(memory, {3, 4, 5}, pages, 1, false));
    stream.close();
    return device == expected;
}

int main() {
    int passed = 0, failed = 0;
    for (const std::string& instruction_set : instruction_sets())
        for (const uint64_t size : {1, 255, 256, 4096, 300001})
            ++(round_trips(instruction_set, size) ? passed : failed);
    // The start of SHA-256 of 80 zero bytes.
    ++(chain(std::string(16, 0), std::string(64, 0), 64, true).substr(0, 4) == "\x5b\x6f\xb5\x8e" ? passed : failed);
    std::printf("%s: %d passed, %d failed\n", instruction_sets()[0].c_str(), passed, failed);
    return failed;
}
