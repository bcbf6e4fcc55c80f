// Gather and scatter on the CPU, once for each instruction set.
#pragma once

#include <string>
#include <vector>

#include "copy.h"

namespace kvferry {

// Moves the part of a copy that [begin, end) stands for: ranges that cover all its positions move each byte once. The
// bytes are visible to other cores when it returns.
using CopyFunction = void (*)(const Copy& copy, uint64_t begin, uint64_t end);

// The instruction sets that this processor has, fastest first.
std::vector<std::string> instruction_sets();

CopyFunction copy_function(const std::string& instruction_set);

}  // namespace kvferry
