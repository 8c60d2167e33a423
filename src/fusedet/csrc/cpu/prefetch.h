#pragma once

#include <algorithm>

#include "kernels/common.h"

namespace fusedet {

constexpr int64_t kLine = 64;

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

// Rows of a matrix in memory.
struct Patch {
  const char* start = nullptr;
  int64_t rows = 0, bytes = 0, pitch = 0;

  Patch() = default;

  template <typename T>
  Patch(const T* start, int64_t rows, int64_t width, int64_t pitch)
      : start(reinterpret_cast<const char*>(start)),
        rows(rows),
        bytes(width * sizeof(T)),
        pitch(pitch * sizeof(T)) {
    if (width == pitch) bytes *= rows, this->rows = 1;
  }

  template <typename T>
  Patch(const T* start, int64_t count) : Patch(start, 1, count, count) {}

  // One of several like parts.
  Patch part(int64_t index, int64_t parts) const {
    Patch result = *this;
    int64_t& divided = rows == 1 ? result.bytes : result.rows;
    const int64_t begin = index * divided / parts;
    divided = (index + 1) * divided / parts - begin;
    result.start += begin * (rows == 1 ? 1 : pitch);
    return result;
  }
};

// Memory that is needed soon, which a product asks for evenly while it runs. One core alone reads
// memory so slowly that this must not wait for the product's end.
class Upcoming {
 public:
  void add(Patch patch) {
    if (patch.start && patch.rows > 0 && patch.bytes > 0) patches_[count_++] = patch;
  }

  void spread_over(int64_t steps) {
    int64_t lines = 0;
    for (int i = 0; i < count_; ++i) lines += patches_[i].rows * ceil_div(patches_[i].bytes, kLine);
    per_step_ = ceil_div(lines, std::max<int64_t>(steps, 1));
  }

  FUSEDET_INLINE void step() {
    for (int64_t left = per_step_ * kLine; left > 0 && next_ < count_;) {
      Patch& patch = patches_[next_];
      const int64_t stop = std::min(patch.bytes, offset_ + left);
      int64_t at = offset_;
      for (; at < stop; at += kLine) __builtin_prefetch(patch.start + at, 0, 2);
      left -= at - offset_;
      offset_ = at < patch.bytes ? at : 0;
      if (offset_ > 0) return;
      patch.start += patch.pitch;
      next_ += --patch.rows == 0;
    }
  }

 private:
  Patch patches_[8];
  int count_ = 0, next_ = 0;
  int64_t offset_ = 0, per_step_ = 0;
};

}  // namespace fusedet
