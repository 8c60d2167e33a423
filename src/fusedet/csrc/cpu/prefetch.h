#pragma once

#include <algorithm>

#include "kernels/common.h"

namespace fusedet {

// Asks for a range of memory bit by bit, so that it arrives while the loop that calls step() is
// busy with data that is in the cache already.
class Prefetch {
 public:
  Prefetch() = default;

  Prefetch(const void* start, int64_t bytes, int64_t steps)
      : next_(static_cast<const char*>(start)),
        end_(next_ + bytes),
        per_step_(ceil_div(bytes, kLine * std::max<int64_t>(steps, 1)) * kLine) {}

  FUSEDET_INLINE void step() {
    const char* stop = next_ + std::min<int64_t>(per_step_, end_ - next_);
    for (; next_ < stop; next_ += kLine) __builtin_prefetch(next_, 0, 2);  // into the L2 cache
  }

 private:
  static constexpr int64_t kLine = 64;
  const char *next_ = nullptr, *end_ = nullptr;
  int64_t per_step_ = 0;
};

// The next rows of the two tensors that a kernel streams through.
struct Lookahead {
  Prefetch first, second;

  FUSEDET_INLINE void step() {
    first.step();
    second.step();
  }
};

}  // namespace fusedet
