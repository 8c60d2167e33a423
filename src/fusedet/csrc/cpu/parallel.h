#pragma once

#include <cstdint>
#include <functional>

namespace fusedet {

// Elements below which a range is not worth another thread.
constexpr int64_t kGrainElements = 1 << 14;

// Runs body(begin, end) over [0, count) on torch's threads, in ranges of at least `grain`.
// It is defined in bindings/, so that kernels need no torch header.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace fusedet
